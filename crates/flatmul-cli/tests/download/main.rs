//! Downloads and the cache, with a hub that the tests start.

mod choice;
mod damage;
mod hub;
mod network;
