//! What Ctrl-C does in a chat.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Result;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

/// Ctrl-C is noted while an answer is made. Between answers, a line editor takes it as a key. A chat that waits for a
/// pipe has no such editor, and is ended by it like any command.
pub struct Interrupt {
    has_come: Arc<AtomicBool>,
    is_between_answers: Arc<AtomicBool>,
}

impl Interrupt {
    pub fn catch(has_editor: bool) -> Result<Self> {
        let interrupt = Self { has_come: Arc::default(), is_between_answers: Arc::new(true.into()) };
        if !has_editor {
            flag::register_conditional_default(SIGINT, interrupt.is_between_answers.clone())?;
        }
        flag::register(SIGINT, interrupt.has_come.clone())?;
        Ok(interrupt)
    }

    /// Runs `answer`, which can ask [`Self::has_come`].
    pub fn during<T>(&self, answer: impl FnOnce() -> T) -> T {
        self.has_come.store(false, SeqCst);
        self.is_between_answers.store(false, SeqCst);
        let result = answer();
        self.is_between_answers.store(true, SeqCst);
        result
    }

    pub fn has_come(&self) -> bool {
        self.has_come.load(SeqCst)
    }
}
