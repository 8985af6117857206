//! `flatmul chat`.
//!
//! Each turn submits the whole conversation, since a template may write earlier turns anew. The engine still has the
//! pages of what stayed the same, and computes only the rest.

mod input;
mod interrupt;

use anyhow::{Result, ensure};
use flatmul_llm::text::{Message, Role};

use crate::common::{Common, note};
use crate::runner::{Answer, DecodingFlags, Encoder, Ending, ModelFlags, Overrides, Prompt, Suggestions};
use input::{Input, Said};
use interrupt::Interrupt;

#[derive(clap::Args)]
pub struct Arguments {
    /// A system prompt, which comes before what the user says
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    decoding: DecodingFlags,
}

const HELP: &str = "Ctrl-C ends an answer, and Ctrl-D or /exit the chat. /undo takes back the last turn, and /clear all of them";

const NOT_SENT: &str = "The message was not sent, and the conversation is as it was. /undo or /clear makes room, and the \
                        Up key brings the message back";

pub fn run(arguments: &Arguments, common: &Common) -> Result<()> {
    arguments.decoding.check()?;
    let device = common.open()?;
    let (files, tokenizer) = arguments.model.open()?;
    ensure!(
        tokenizer.has_chat_template(),
        "the model has no chat template; `flatmul generate` continues a text"
    );
    let mut encoder = Encoder::new(&files, &tokenizer, arguments.system.as_deref(), false);
    // A trial turn shows whether the template takes the system prompt, and which of the model's settings apply.
    let mut suggestions = Suggestions::new(tokenizer.defaults());
    let trial = encoder.encode(&Prompt::Text("a".into()))?;
    arguments.decoding.job(trial, &Overrides::default(), &mut suggestions);
    suggestions.announce();

    let loaded = files.load(&tokenizer, &device, common)?;
    encoder.room = loaded.open_ended_room();
    let mut engine = loaded.engine(&tokenizer, 1, encoder.room.tokens, usize::MAX)?;

    let mut input = Input::new()?;
    let interrupt = Interrupt::catch(input.is_typed())?;
    if input.is_typed() {
        note(HELP);
    }
    // The user's messages and the model's, in pairs.
    let mut conversation = Vec::new();
    while let Some(Said { text, line }) = input.read()? {
        match text.trim() {
            "/exit" | "/quit" => break,
            "/help" => note(HELP),
            "/undo" => take_back(&mut conversation, 1),
            "/clear" => take_back(&mut conversation, usize::MAX),
            _ => {
                let said = Message::new(Role::User, text);
                let messages = Vec::from_iter(conversation.iter().chain([&said]).cloned());
                let prompt = match (encoder.encode(&Prompt::Messages(messages)), line) {
                    (Ok(prompt), _) => prompt,
                    // The lines that follow in a pipe were written for a chat in which this one was said.
                    (Err(error), Some(line)) => {
                        return Err(error.context(format!("standard input: line {line}")));
                    }
                    (Err(error), None) => {
                        note(format_args!("{error:#}\n{NOT_SENT}"));
                        continue;
                    }
                };
                let job = arguments.decoding.job(prompt, &Overrides::default(), &mut suggestions);
                let mut answer = Answer::submit(job, &tokenizer, &mut engine)?;
                interrupt.during(|| answer.run_alone(&mut engine, common, || interrupt.has_come()))?;
                if !common.json {
                    answer.note_cut(encoder.room);
                }
                if matches!(answer.ending, Some(Ending::Interrupted)) && answer.report.text.is_empty() {
                    note("the answer had not begun, so that message is taken back");
                } else {
                    conversation.extend([said, Message::new(Role::Assistant, answer.report.text)]);
                }
            }
        }
    }
    Ok(())
}

/// Removes the last `turns`, each a message and its answer.
fn take_back(conversation: &mut Vec<Message>, turns: usize) {
    let left = (conversation.len() / 2).saturating_sub(turns);
    conversation.truncate(2 * left);
    match left {
        0 => note("the conversation is empty"),
        _ => note(format_args!("the conversation is back at the end of turn {left}")),
    }
}
