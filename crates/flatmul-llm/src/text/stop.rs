//! Ending a text before a stop string, while its pieces come.

pub struct Stops {
    strings: Vec<String>,
    /// The end of the text so far, which is the start of a stop string.
    held: String,
    is_reached: bool,
}

impl Stops {
    /// An empty string stops nothing.
    pub fn new(mut strings: Vec<String>) -> Self {
        strings.retain(|string| !string.is_empty());
        Self { strings, held: String::new(), is_reached: false }
    }

    pub fn is_reached(&self) -> bool {
        self.is_reached
    }

    /// Takes the next piece, and gives the text that is now certain to come before any stop string.
    pub fn push(&mut self, piece: &str) -> String {
        if self.is_reached {
            return String::new();
        }
        self.held += piece;
        let (strings, held) = (&self.strings, &mut self.held);
        if let Some(start) = strings.iter().filter_map(|string| held.find(string)).min() {
            self.is_reached = true;
            held.truncate(start);
            return std::mem::take(held);
        }
        let may_begin_one = |&start: &usize| strings.iter().any(|string| string.starts_with(&held[start..]));
        let ready = held.char_indices().map(|(start, _)| start).find(may_begin_one).unwrap_or(held.len());
        held.drain(..ready).collect()
    }

    /// Takes a token that prints nothing. It ends the text if its `spelling` is a stop string.
    pub fn push_silent(&mut self, spelling: &str) {
        self.is_reached |= self.strings.iter().any(|string| string == spelling);
    }

    /// The text that was held back, and that became no stop string.
    pub fn finish(self) -> String {
        self.held
    }
}
