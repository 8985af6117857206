//! Each kind of draft head. tools/compare_draft_heads.py has put the guesses of its makers' code in draft_heads.jsonl.

use std::collections::{BTreeMap, BTreeSet};

use flatmul::{Device, Precision};
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Bounds, Draft, DraftHead, Engine, LoadOptions, Model, Request, Sampling, Session};
use serde::Deserialize;
use serde_json::Value;

use super::answers::settings;
use super::batches::{Truth, requests};
use super::{SEED, bits, config, load, logits, tokens};

#[derive(Deserialize)]
struct Case {
    name: String,
    /// What differs from the tiny model's. The head is the target's own if it is null.
    target: Value,
    head: Value,
    /// After each of some numbers of tokens.
    guesses: BTreeMap<usize, Vec<u32>>,
}

fn cases() -> impl Iterator<Item = Case> {
    include_str!("../draft_heads.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

impl Case {
    fn load(&self, device: &Device, format: &str, precision: Precision) -> (Model, DraftHead) {
        let target = random::checkpoint(&config(self.target.clone()), SEED).unwrap();
        let head = if self.head.is_null() {
            target.mtp()
        } else {
            random::checkpoint(&config(self.head.clone()), SEED + 1)
        };
        let (model, options) = (
            load(&target, device, format, precision),
            LoadOptions { format: format.parse().ok(), ..LoadOptions::default() },
        );
        let head = DraftHead::load(&head.unwrap(), &model, options).unwrap();
        (model, head)
    }
}

/// For two sequences, and drafts of `count` tokens.
fn session<'m>(model: &'m Model, head: &'m DraftHead, tokens: usize, count: usize) -> Session<'m> {
    let bounds = Bounds {
        sequences: 2,
        tokens,
        cache_tokens: 2 * tokens + 32,
        rows: 32,
        logit_rows: 2 * (1 + count),
        undo: count,
    };
    Session::with_head(model, head, bounds).unwrap()
}

/// The guesses after these texts, of which the cache lacks only the last tokens.
fn guesses(session: &mut Session, texts: &[(usize, &[u32])], count: usize) -> Vec<u32> {
    let (mut guessed, mut guesses) = (Vec::new(), Vec::new());
    session
        .guess(
            texts.iter().map(|(index, text)| (*index, text[text.len() - 1])),
            count,
            [&mut guessed, &mut guesses],
        )
        .unwrap();
    assert_eq!(guessed.len(), texts.len());
    guesses
}

fn read_up_to(session: &mut Session, batch_index: usize, text: &[u32]) {
    session.settle(batch_index, text.len());
    session.feed(batch_index, &text[session.cached(batch_index)..], 0).unwrap();
}

pub fn guesses_are_their_makers(device: &Device) {
    for case in cases() {
        let ((model, head), text) = (case.load(device, "bf16", Precision::Exact), tokens(48));
        let count = head.guesses()[0];
        let mut session = session(&model, &head, 64, count);
        assert!(!case.guesses.is_empty(), "{}", case.name);
        // The other sequence stays at the first length, and its guesses stay what they were.
        let (&first, first_guesses) = case.guesses.first_key_value().unwrap();
        read_up_to(&mut session, 0, &text[..first - 1]);
        for (&length, theirs) in &case.guesses {
            read_up_to(&mut session, 1, &text[..length - 1]);
            let ours = guesses(&mut session, &[(1, &text[..length]), (0, &text[..first])], count);
            assert_eq!(ours, [&theirs[..], first_guesses].concat(), "{} after {length} tokens", case.name);
        }
    }
}

/// Blocks of which 0, 1 and so on up to all guesses are right give the logits of plain decoding, and leave the head guessing what it
/// does after a prompt.
pub fn any_count_of_accepted_tokens_leaves_no_trace(device: &Device) {
    for case in cases() {
        let (model, head) = case.load(device, "affine4-g64", Precision::High);
        let count = head.guesses()[0];
        let text = tokens(5 + (count + 2) * (count + 3) / 2);
        let plain = logits(&model, &text, 32);
        let mut session = session(&model, &head, text.len() + count + 1, count);
        read_up_to(&mut session, 0, &text[..4]);
        for accepted in (0..=count).chain([0]) {
            let start = session.cached(0);
            read_up_to(&mut session, 1, &text[..start]);
            let both = guesses(&mut session, &[(0, &text[..=start]), (1, &text[..=start])], count);
            assert_eq!(both[..count], both[count..], "{}, before {accepted} are accepted", case.name);

            let block = [&text[start..=start + accepted], &vec![255; count - accepted]].concat();
            session.settle(0, start + 1);
            session.feed(0, &block, 1 + count).unwrap();
            for row in 0..=accepted {
                assert_eq!(
                    bits(session.logits(row).unwrap()),
                    bits(&plain[start + row]),
                    "{}, row {row}",
                    case.name
                );
            }
            session.truncate(0, start + 1 + accepted).unwrap();
        }
    }
}

/// Rounds in which the first 0, 1 and so on up to all guesses are right, alone and beside a sequence that accepts the rest. The device
/// counts them, feeds the head's own guesses in the other places, and gives the logits and the likeliest tokens of plain decoding.
pub fn a_round_accepts_any_count_on_the_device(device: &Device) {
    for case in cases() {
        let (model, head) = case.load(device, "affine4-g64", Precision::High);
        let (count, mut text) = (head.guesses()[0], tokens(5));
        let length = 5 + (count + 2) * (count + 3) / 2;
        let (mut alone, mut plain) =
            (Session::new(&model, Bounds::single(length, 1)).unwrap(), vec![None; 4]);
        while text.len() < length {
            alone.feed(0, &text[alone.cached(0)..], 1).unwrap();
            let (token, logprob) = alone.likeliest(0).unwrap();
            plain.push(Some((bits(alone.logits(0).unwrap()), token, logprob.to_bits())));
            text.push(token);
        }
        for sequences in [1, 2] {
            let mut session = session(&model, &head, length + count, count);
            (0..sequences).for_each(|index| read_up_to(&mut session, index, &text[..4]));
            for round in 0..=count {
                let blocks = Vec::from_iter(
                    (0..sequences).map(|index| (session.cached(index), [round, count - round][index])),
                );
                for (index, &(start, right)) in blocks.iter().enumerate() {
                    let mut given = text[start..=start + right].to_vec();
                    given.extend((right < count).then(|| text[start + right + 1] ^ 1));
                    session.settle(index, start + 1);
                    assert_eq!(
                        session.queue_guesses(index, &given, count).unwrap(),
                        Some(index * (1 + count))
                    );
                }
                session.run().unwrap();
                for (index, &(start, right)) in blocks.iter().enumerate() {
                    let (first, name) = (
                        index * (1 + count),
                        format!("{}, {right} right of {sequences} sequences", case.name),
                    );
                    assert_eq!(session.verdict(first).unwrap().unwrap().accepted(), right, "{name}");
                    for row in 0..=right {
                        let (token, logprob) = session.likeliest(first + row).unwrap();
                        let found = (bits(session.logits(first + row).unwrap()), token, logprob.to_bits());
                        assert!(Some(found) == plain[start + row], "{name}, row {row}");
                    }
                    session.truncate(index, start + 1 + right).unwrap();
                }
            }

            let texts =
                Vec::from_iter((0..sequences).map(|index| (index, &text[..=session.cached(index) - index])));
            let apart = guesses(&mut session, &texts, count);
            for (index, text) in texts {
                session.queue_guesses(index, &text[text.len() - 1..], count).unwrap().unwrap();
            }
            session.run().unwrap();
            for (index, apart) in apart.chunks(count).enumerate() {
                let verdict = session.verdict(index * (1 + count)).unwrap().unwrap();
                assert_eq!(Vec::from_iter(verdict.guesses()), apart, "{}", case.name);
            }
        }
    }
}

/// A random head seldom guesses right, so the models here have four tokens.
pub fn answers_are_those_of_plain_decoding(device: &Device) {
    for mut case in cases() {
        case.target["vocab_size"] = 4.into();
        if !case.head.is_null() {
            (case.head["vocab_size"], case.head["dflash_config"]["mask_token_id"]) = (4.into(), 3.into());
            if let Some(candidates) = case.head["dflash_config"].get_mut("selector_top_k") {
                *candidates = 3.into();
            }
        }
        let (model, head) = case.load(device, "affine4-g64", Precision::High);
        let mut all = requests(6, 40, 24);
        all.iter_mut().flat_map(|request| &mut request.prompt).for_each(|token| *token %= 4);
        for (seed, request) in (0..).zip(&mut all[1..]) {
            request.sampling = Sampling::new(20.0, 1.0, seed).unwrap();
        }
        let prompt = all[0].prompt.clone();
        let truth = Truth::new(&model, &[], all);
        for (sequences, count, is_tight) in [(1, None, false), (4, Some(2), false), (6, None, true)] {
            let made = truth.check(sequences, Some((Draft::Head(&head), count)), is_tight);
            assert!(0 < made.accepted && made.accepted < made.drafted, "{}: {made:?}", case.name);
        }

        // With all tokens about as likely, steps accept none, one and both of two guesses.
        let mut engine = Engine::new(&model, settings(Some(Draft::Head(&head)), Some(2))).unwrap();
        engine
            .submit(Request { prompt, max_tokens: 110, sampling: Sampling::new(50.0, 1.0, 1).unwrap() })
            .unwrap();
        let mut yields = BTreeSet::new();
        while engine.unfinished() > 0 {
            engine.step().unwrap();
            yields.extend(engine.updates().map(|update| update.tokens.len()));
        }
        assert_eq!(Vec::from_iter(yields), [1, 2, 3], "{}", case.name);
    }
}
