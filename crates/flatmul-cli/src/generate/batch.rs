//! Answering a file of requests.
//!
//! The requests are gone through three times: they are parsed before the model is fetched, tokenized before its weights
//! are loaded, and then answered. Each pass hands them to the next in a [`Spool`]. So a bad line is found before any
//! work is spent, the input is read once and may be a pipe, and memory does not follow the number of requests.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, stdin};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use flatmul_llm::{Engine, Tokenizer};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::spool::Spool;
use super::tally::{Tally, counted};
use super::{Arguments, request};
use crate::common::{Common, note};
use crate::lines::Lines;
use crate::runner::{Answer, Encoder, Ending, Job, Overrides, Prompt, Suggestions};

/// While one long answer holds up the output, this many batches of later ones may be worked on and wait.
const BATCHES_AHEAD: usize = 32;

pub fn run(path: &Path, arguments: &Arguments, common: &Common) -> Result<()> {
    let is_stdin = path.as_os_str() == "-";
    let name = if is_stdin { "standard input".to_owned() } else { path.display().to_string() };
    let requests = if is_stdin {
        if stdin().is_terminal() {
            note("type one JSON object a line, and end with Ctrl-D");
        }
        parse(stdin().lock(), &name)?
    } else {
        parse(BufReader::new(File::open(path).with_context(|| format!("cannot read {name}"))?), &name)?
    };
    let (count, device) = (requests.length(), common.open()?);

    let (files, tokenizer) = arguments.model.open()?;
    let (room, mut suggestions) = (files.room(), Suggestions::new(tokenizer.defaults()));
    let encoder = Encoder::new(&files, &tokenizer, arguments.system.as_deref(), arguments.raw);
    let (mut jobs, mut longest, mut prompt_tokens) = (Spool::new()?, 0, 0);
    for request in progress(count, "checked")?.wrap_iter(requests.read()?) {
        let (line, prompt, own) = request?;
        let prompt = encoder.encode(&prompt).with_context(|| format!("{name}: line {line}"))?;
        let job = arguments.decoding.job(prompt, &own, &mut suggestions);
        (longest, prompt_tokens) = (job.tokens().max(longest), prompt_tokens + job.prompt.len());
        jobs.push(&(line, job))?;
    }
    let jobs = jobs.read()?;
    suggestions.announce();

    let clock = Instant::now();
    let loaded = files.load(&tokenizer, &device, common)?;
    let batch = count.min(arguments.max_batch.into());
    let mut engine = loaded.engine(&tokenizer, batch, longest.min(room.tokens), prompt_tokens)?;
    let load_seconds = clock.elapsed().as_secs_f64();

    let (clock, bar, mut tally) = (Instant::now(), progress(count, "answered")?, Tally::default());
    answer_in_order(jobs, &tokenizer, &mut engine, batch, &bar, |line, answer| {
        tally.add(answer);
        if let Some(Ending::Failed(error)) = &answer.ending {
            note(format_args!("{name}: line {line} failed: {error}"));
        }
        common.print(&answer.report, format_args!("==> line {line} <==\n{}\n", answer.report.text))
    })?;
    bar.finish_and_clear();

    let mut summary = tally.summary(clock.elapsed().as_secs_f64());
    if engine.recomputed() > 0 {
        let times = counted(engine.recomputed(), "time");
        summary += &format!("; a request was computed again {times}, which a larger --cache-tokens avoids");
    }
    note(format_args!("{}: loaded in {load_seconds:.2} s; {summary}", device.id()));
    tally.note_cuts(room);
    ensure!(tally.failed == 0, "{} of {} failed", tally.failed, counted(count, "request"));
    Ok(())
}

/// Each request of the file `name`, after its line's number.
fn parse(source: impl BufRead, name: &str) -> Result<Spool<(usize, Prompt, Overrides)>> {
    let (mut lines, mut requests, mut ignored) = (Lines::new(source), Spool::new()?, BTreeSet::new());
    while let Some((line, text)) = lines.read().with_context(|| format!("cannot read {name}"))? {
        let (prompt, own) =
            request::parse(&text, &mut ignored).with_context(|| format!("{name}: line {line}"))?;
        requests.push(&(line, prompt, own))?;
    }
    ensure!(requests.length() > 0, "{name} holds no request");
    if !ignored.is_empty() {
        note(format_args!("{name}: ignoring {}", Vec::from_iter(ignored).join(", ")));
    }
    Ok(requests)
}

/// A bar that shows on a terminal only, and leaves nothing there.
fn progress(count: usize, verb: &'static str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}, {elapsed} so far, {eta} left")?;
    Ok(ProgressBar::new(count as u64)
        .with_style(style)
        .with_message(verb)
        .with_finish(ProgressFinish::AndClear))
}

/// Keeps `batch` requests in the engine, and hands each answer to `emit` once it and all before it have ended.
fn answer_in_order(
    mut jobs: impl Iterator<Item = Result<(usize, Job)>>,
    tokenizer: &Tokenizer,
    engine: &mut Engine,
    batch: usize,
    bar: &ProgressBar,
    mut emit: impl FnMut(usize, &Answer) -> Result<()>,
) -> Result<()> {
    // The answers that are not yet out, with their lines. Their ids are consecutive.
    let mut pending = VecDeque::<(usize, Answer)>::new();
    let mut emitted = 0;
    loop {
        while engine.unfinished() < batch && pending.len() < BATCHES_AHEAD * batch {
            let Some((line, job)) = jobs.next().transpose()? else { break };
            pending.push_back((line, Answer::submit(job, tokenizer, engine)?));
        }
        let Some(first) = pending.front().map(|(_, answer)| answer.id) else { return Ok(()) };

        let clock = Instant::now();
        engine.step()?;
        let seconds = clock.elapsed().as_secs_f64();
        pending.iter_mut().for_each(|(_, answer)| answer.count_step(seconds));
        let mut stopped = Vec::new();
        for update in engine.updates() {
            let (_, answer) = &mut pending[(update.id - first) as usize];
            if answer.take(update)? {
                stopped.push(answer.id);
            }
        }
        for id in stopped {
            engine.cancel(id);
        }

        while let Some((line, answer)) = pending.pop_front_if(|(_, answer)| answer.ending.is_some()) {
            bar.suspend(|| emit(line, &answer))?;
            emitted += 1;
        }
        bar.set_position((emitted + pending.len() - engine.unfinished()) as u64);
    }
}
