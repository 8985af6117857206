//! Answering one prompt.

use std::time::Instant;

use anyhow::Result;

use super::Arguments;
use super::tally::drafts;
use crate::common::{Common, note};
use crate::runner::{Answer, Encoder, Overrides, Prompt, Suggestions};

pub fn run(arguments: &Arguments, common: &Common) -> Result<()> {
    let (text, device) = (arguments.source.read()?, common.open()?);
    let (files, tokenizer) = arguments.model.open()?;
    let (room, mut suggestions) = (files.room(), Suggestions::new(tokenizer.defaults()));
    let encoder = Encoder::new(&files, &tokenizer, arguments.system.as_deref(), arguments.raw);
    let prompt = encoder.encode(&Prompt::Text(text))?;
    let job = arguments.decoding.job(prompt, &Overrides::default(), &mut suggestions);
    suggestions.announce();

    let clock = Instant::now();
    let loaded = files.load(&tokenizer, &device, common)?;
    let mut engine = loaded.engine(&tokenizer, 1, job.tokens().min(room.tokens), job.prompt.len())?;
    let load_seconds = clock.elapsed().as_secs_f64();

    let mut answer = Answer::submit(job, &tokenizer, &mut engine)?;
    answer.run_alone(&mut engine, common, || false)?;
    if !common.json {
        let report = &answer.report;
        note(format_args!(
            "{}: loaded in {load_seconds:.2} s; prompt {} tokens, {:.0} a second; answer {} tokens, {:.1} a second{}",
            device.id(),
            report.prompt_tokens.len(),
            report.prefill_tokens_per_s,
            report.tokens.len(),
            report.decode_tokens_per_s,
            drafts(report.accepted, report.drafted),
        ));
        answer.note_cut(room);
    }
    Ok(())
}
