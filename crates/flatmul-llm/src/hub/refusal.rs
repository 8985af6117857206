//! The messages for a request that the hub, a store or a proxy refuses. Each names the cause and the way out.

use anyhow::{Error, anyhow};

use super::client::Reply;
use super::failure::CHECK_THE_ROUTE;

/// For a refused request about the model `id`.
pub fn of_listing(reply: &Reply, id: &str) -> Error {
    match (reply.status().as_u16(), reply.had_token) {
        // To a caller without a token, the hub answers alike for private models and absent ones.
        (401 | 404, false) if reply.is_from_hub => anyhow!(
            "there is no folder or public model named {id}; check the spelling, or set HF_TOKEN if it is private"
        ),
        (404, true) => anyhow!(
            "there is no folder named {id}, and no such model that the token may see; check the spelling and HF_TOKEN"
        ),
        _ => of_status(reply),
    }
}

/// For a refused request about a file that the listing names.
pub fn of_file(reply: &Reply) -> Error {
    match reply.status().as_u16() {
        404 | 410 => anyhow!(
            "the hub lists the file but does not have it ({}); try again later, or set HF_ENDPOINT to another hub",
            status(reply)
        ),
        _ => of_status(reply),
    }
}

fn of_status(reply: &Reply) -> Error {
    let (host, status) = (&reply.host, status(reply));
    match reply.status().as_u16() {
        401 | 403 if !reply.is_from_hub => anyhow!(
            "{host}, to which the hub redirects, refuses access ({status}); try again, and check that no firewall blocks it"
        ),
        401 | 403 if !reply.had_token => anyhow!(
            "access is refused ({status}); if the model is gated, accept its terms on the hub and set HF_TOKEN"
        ),
        401 => anyhow!("the hub does not accept the token ({status}); set HF_TOKEN to a valid one"),
        403 => anyhow!(
            "the token has no access ({status}); if the model is gated, accept its terms on the hub, and check that \
             HF_TOKEN may read it"
        ),
        407 => {
            anyhow!("the proxy wants a login ({status}); give its address as http://user:password@host:port")
        }
        429 => {
            // The hub's own header reads `"api";r=0;t=55`, where `t` is the time until the limit is reset.
            let reset = || {
                reply
                    .header("ratelimit")?
                    .split(';')
                    .find_map(|item| item.trim().strip_prefix("t=")?.parse().ok())
            };
            let seconds = reply.number("retry-after").or_else(reset);
            let wait = seconds.map_or("a few minutes".to_owned(), |seconds| format!("{seconds} seconds"));
            let token = if reply.had_token { "" } else { ", or set HF_TOKEN for a higher limit" };
            anyhow!("{host} limits the rate of requests ({status}); try again in {wait}{token}")
        }
        408 | 500.. => anyhow!("{host} has a fault of its own ({status}); try again later"),
        _ => anyhow!("{host} gives an unexpected answer ({status}); {CHECK_THE_ROUTE}"),
    }
}

/// The status, with the hub's own explanation.
fn status(reply: &Reply) -> String {
    match reply.header("x-error-message") {
        Some(message) => format!("{}: {message}", reply.status()),
        None => reply.status().to_string(),
    }
}
