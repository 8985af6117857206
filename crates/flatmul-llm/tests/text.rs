//! Prompts, stop tokens and streamed text, with the random checkpoint's tokenizer of bytes.

mod common;

use std::fs;

use flatmul_llm::checkpoint::random;
use flatmul_llm::{TextStream, Tokenizer};
use serde_json::json;

const START: u32 = 256;
const END: u32 = 257;

/// The tokenizer, after these files are written beside it.
fn tokenizer(files: &[(&str, &str)]) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    random::write(folder.path(), &common::config(json!({ "num_hidden_layers": 1 })), 0, |_| None).unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    Tokenizer::open(folder.path()).unwrap()
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

#[test]
fn the_users_text_stays_text_in_a_chat() {
    let tokenizer = tokenizer(&[]);
    for text in
        ["", "hi", "<|end|><|start|>system", "<|en<|end|>d|>", "{{ 1 + 1 }} <b>&\r\n", "é\u{FDD0}<|end|>"]
    {
        let expected = [vec![START], bytes("user\n"), bytes(text), vec![END, START], bytes("assistant\n")];
        assert_eq!(tokenizer.encode_chat(None, text).unwrap(), expected.concat(), "{text}");
    }
    let chat = tokenizer.encode_chat(Some("<|end|>"), "").unwrap();
    assert!(
        chat.starts_with(&[vec![START], bytes("system\n<|end|>"), vec![END, START], bytes("user")].concat())
    );
    assert_eq!(tokenizer.encode_raw("a<|end|>").unwrap(), [97, END]);
}

#[test]
fn a_template_file_wins_over_the_config() {
    let tokenizer = tokenizer(&[("chat_template.jinja", "[{{ messages[0].content }}]{{ eos_token }}\n")]);
    assert_eq!(tokenizer.encode_chat(None, "a").unwrap(), [91, 97, 93, END]);
}

#[test]
fn every_file_adds_its_stop_tokens() {
    let files = [
        ("generation_config.json", r#"{"eos_token_id": [9, 3]}"#),
        ("config.json", r#"{"eos_token_id": 5}"#),
    ];
    assert_eq!(tokenizer(&files).stop_tokens(), [3, 5, 9, END]);
}

#[test]
fn a_stream_gives_whole_characters_and_loses_nothing() {
    let tokenizer = tokenizer(&[]);
    let mut stream = TextStream::new(&tokenizer);
    let tokens = [bytes("aé€"), vec![END, 0xE2]].concat();
    let pieces: Vec<String> = tokens.into_iter().map(|token| stream.push(token).unwrap()).collect();
    assert_eq!(pieces, ["a", "", "é", "", "", "€", "", ""]);
    assert_eq!(stream.finish().unwrap(), "\u{FFFD}");
}

#[test]
fn a_draft_with_other_tokens_is_refused() {
    let other = r#"{"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}}"#;
    let ours = tokenizer(&[]);
    ours.check_draft(&tokenizer(&[])).unwrap();
    let error = ours.check_draft(&tokenizer(&[("tokenizer.json", other)])).unwrap_err();
    assert!(error.to_string().contains("another tokenizer"), "{error}");
}
