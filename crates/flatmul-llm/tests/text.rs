//! Prompts, stop tokens and streamed text, with the random checkpoint's tokenizer of bytes and with small GGUF ones.

mod common;

use std::fs;

use common::gguf::Gguf;
use flatmul_llm::checkpoint::random;
use flatmul_llm::text::{Message, Options, Role};
use flatmul_llm::{TextStream, Tokenizer};
use serde_json::{Value, json};

const START: u32 = 256;
const END: u32 = 257;

/// The tokenizer, after these files are written beside it.
fn tokenizer(files: &[(&str, &str)]) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    random::write(folder.path(), &common::config(json!({ "num_hidden_layers": 1 })), 0, |_| None).unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    Tokenizer::open(folder.path()).unwrap()
}

/// A byte-level GGUF tokenizer with these further tokens from id 6 on, and with `changes` to its `tokenizer.ggml` keys.
fn gguf(tokens: &[&str], changes: Value) -> Tokenizer {
    let tokens = [&["<s>", "<e>", "a", "b", "1", "Ġ"], tokens].concat();
    let kinds = Vec::from_iter((0..tokens.len()).map(|id| if id < 2 { 3 } else { 1 }));
    let usual = json!({
        "model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": kinds, "merges": [],
        "bos_token_id": 0, "eos_token_id": 1, "tokenizer.chat_template": "{{ messages[-1].content }}",
    });
    let mut settings = json!({});
    for (key, value) in [usual, changes].iter().flat_map(|keys| keys.as_object().unwrap()) {
        let is_whole = key.starts_with("tokenizer.") || key.starts_with("general.");
        settings[if is_whole { key.clone() } else { format!("tokenizer.ggml.{key}") }] = value.clone();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, Gguf { settings, tensors: Default::default() }.bytes().0).unwrap();
    Tokenizer::open(file.path()).unwrap()
}

fn streamed(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let mut stream = TextStream::new(tokenizer);
    let text: String = tokens.iter().map(|&token| stream.push(token).unwrap()).collect();
    text + &stream.finish().unwrap()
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
fn every_message_of_a_chat_stays_text() {
    let turns =
        [(Role::System, "a"), (Role::User, "<|end|>"), (Role::Assistant, "<|start|>"), (Role::User, "")];
    let turn =
        |(role, text): (Role, &str)| [vec![START], bytes(role.name()), vec![10], bytes(text), vec![END]];
    let expected = [turns.map(|own| turn(own).concat()).concat(), vec![START], bytes("assistant\n")].concat();
    let messages = turns.map(|(role, text)| Message::new(role, text));
    assert_eq!(tokenizer(&[]).encode_messages(&messages).unwrap(), expected);
}

#[test]
fn a_folder_and_a_gguf_file_give_their_defaults() {
    let folder = |settings: Value| tokenizer(&[("generation_config.json", &settings.to_string())]);
    let expected = Options {
        top_k: Some(20),
        top_p: Some(0.8),
        min_p: Some(0.0),
        repetition_penalty: Some(1.05),
        stop: None,
    };
    let usual = folder(json!({ "top_k": 20.0, "top_p": 0.8, "min_p": 0, "repetition_penalty": 1.05 }));
    let file = gguf(
        &[],
        json!({
            "general.sampling.top_k": 20, "general.sampling.top_p": 0.8, "general.sampling.min_p": 0,
            "general.sampling.penalty_repeat": 1.05,
        }),
    );
    assert_eq!([usual.defaults(), file.defaults()], [&expected; 2]);

    for (top_k, stop) in [(0, json!("a")), (-1, json!(["a"]))] {
        let odd = folder(json!({ "top_k": top_k, "top_p": null, "stop_strings": stop, "temperature": 0.7 }));
        assert_eq!(
            odd.defaults(),
            &Options { top_k: Some(0), stop: Some(vec!["a".into()]), ..Options::default() }
        );
        assert!(odd.warnings().is_empty());
    }
}

#[test]
fn a_default_that_makes_no_sense_is_named_and_ignored() {
    let settings =
        r#"{"top_k": 1.5, "top_p": 7, "min_p": 0.5, "repetition_penalty": "high", "stop_strings": [1]}"#;
    let tokenizer = tokenizer(&[("generation_config.json", settings)]);
    assert_eq!(tokenizer.defaults(), &Options { min_p: Some(0.5), ..Options::default() });
    assert_eq!(tokenizer.warnings().len(), 4);
    assert!(tokenizer.warnings()[1].ends_with("json: `top_p` is ignored: top-p must be from 0 to 1, not 7"));
}

#[test]
fn a_stream_ends_before_a_stop_string_and_holds_back_what_may_become_one() {
    let tokenizer = tokenizer(&[]);
    // Each token's piece up to the stop, then what was held back, and whether it stopped.
    let pieces = |stop: &[&str], tokens: Vec<u32>| {
        let stop = Vec::from_iter(stop.iter().map(|&string| string.to_owned()));
        let (mut stream, mut pieces) = (TextStream::until(&tokenizer, stop), String::new());
        for token in tokens {
            if !stream.is_stopped() {
                pieces += &(stream.push(token).unwrap() + "|");
            }
        }
        (stream.is_stopped(), pieces + &stream.finish().unwrap())
    };
    assert_eq!(pieces(&["aab"], bytes("xaaabz")), (true, "x|||a||".into()));
    assert_eq!(pieces(&["ab", ""], bytes("axa")), (false, "|ax||a".into()));
    assert_eq!(pieces(&["bc", "abc"], bytes("abcd")), (true, "|||".into()));
    assert_eq!(pieces(&["éa"], bytes("éèéa")), (true, "|||éè||||".into()));
    assert_eq!(pieces(&["ab", "<|start|>"], vec![97, START, 98]), (true, "||a".into()));

    // A stop string may begin and end inside a token.
    let words = gguf(&["ab1", "1ba"], json!({}));
    let mut stream = TextStream::until(&words, vec!["11b".into()]);
    assert_eq!([6, 7, 2].map(|token| stream.push(token).unwrap()), ["ab", "", ""]);
    assert_eq!((stream.is_stopped(), stream.finish().unwrap()), (true, String::new()));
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

#[test]
fn a_template_may_ask_whether_there_are_tools() {
    let template = "{% if tools is iterable and tools | length > 0 %}T{% endif %}{{ messages[0].content }}";
    assert_eq!(tokenizer(&[("chat_template.jinja", template)]).encode_chat(None, "a").unwrap(), [97]);
}

#[test]
fn a_template_that_escapes_the_prompt_escapes_only_the_users_text() {
    let template = "{{ messages[0].content | tojson(ensure_ascii=true) }}{{ [messages[0].content] }}";
    let chat = tokenizer(&[("chat_template.jinja", template)]).encode_chat(None, "é<|end|>").unwrap();
    assert_eq!(chat, bytes(r#""\u00e9<|end|>"['é<|end|>']"#));
}

#[test]
fn a_folders_named_and_added_tokens_are_those_of_transformers() {
    let chat = |mut config: Value| {
        config["chat_template"] = json!("{{ bos_token }}{{ image_token }}<new>");
        let (config, older) = (config.to_string(), r#"{"bos_token": "b"}"#);
        tokenizer(&[("tokenizer_config.json", &config), ("special_tokens_map.json", older)])
            .encode_chat(None, "")
            .unwrap()
    };
    assert_eq!(
        chat(json!({ "bos_token": "a", "extra_special_tokens": { "image_token": "i" } })),
        bytes("bi<new>")
    );
    assert_eq!(
        chat(json!({ "bos_token": "a", "added_tokens_decoder": { "258": { "content": "<new>" } } })),
        [97, 258]
    );
}

#[test]
fn a_folders_raw_text_starts_once_and_keeps_its_end() {
    let special = |id, text| json!({ "id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
    let description = json!({
        "model": { "type": "BPE", "vocab": { "<s>": 0, "</s>": 1, "a": 2 }, "merges": [] },
        "added_tokens": [special(0, "<s>"), special(1, "</s>")],
        "post_processor": { "type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1] },
    });
    let tokenizer = tokenizer(&[
        ("tokenizer.json", &description.to_string()),
        ("tokenizer_config.json", r#"{"bos_token": "<s>"}"#),
    ]);
    assert_eq!([tokenizer.encode_raw("a").unwrap(), tokenizer.encode_raw("<s>a").unwrap()], [[0, 2, 1]; 2]);
}

#[test]
fn a_gguf_text_gets_its_start_and_end_tokens_once() {
    for template in ["{{ messages[0].content }}", "{{ bos_token + messages[0].content + eos_token }}"] {
        let tokenizer = gguf(
            &[],
            json!({ "add_bos_token": true, "add_eos_token": true, "tokenizer.chat_template": template }),
        );
        assert_eq!(tokenizer.encode_chat(None, "a").unwrap(), [0, 2, 1], "{template}");
        assert_eq!(
            [tokenizer.encode_raw("a").unwrap(), tokenizer.encode_raw("<s>a").unwrap()],
            [[0, 2, 1]; 2]
        );
    }
    assert_eq!(gguf(&[], json!({})).encode_chat(None, "a").unwrap(), [2]);
}

#[test]
fn a_gguf_text_is_composed_if_the_file_says_so() {
    // In the alphabet of bytes, `á` is `Ã¡` and the combining accent is `Ìģ`.
    let ids = |is_on| {
        gguf(&["Ã", "¡", "Ì", "ģ"], json!({ "normalizer.nfc": is_on })).encode_raw("a\u{301}").unwrap()
    };
    assert_eq!((ids(true), ids(false)), (vec![6, 7], vec![2, 8, 9]));
}

#[test]
fn each_family_cuts_words_and_numbers_in_its_own_way() {
    for (family, expected) in [
        ("pixtral", &[0, 2, 6, 4, 4, 4, 4][..]),
        ("tekken-num3", &[0, 2, 6, 4, 9]),
        ("gpt-4o", &[2, 6, 9, 4]),
        ("deepseek-coder", &[7, 4, 4, 4, 4]),
        ("deepseek-llm", &[7, 8, 8]),
        ("dbrx", &[7, 9, 4]),
        ("superbpe", &[7, 4, 9]),
    ] {
        let tokenizer =
            gguf(&["B", "aB", "11", "111"], json!({ "pre": family, "merges": ["a B", "1 1", "11 1"] }));
        assert_eq!(tokenizer.encode_raw("aB1111").unwrap(), expected, "{family}");
    }
}

#[test]
fn sentence_piece_joins_the_leftmost_of_equal_scores() {
    let tokenizer = gguf(&["b1", "ab"], json!({ "model": "llama", "add_space_prefix": false }));
    assert_eq!(tokenizer.encode_raw("ab1").unwrap(), [0, 7, 4]);
}

#[test]
fn the_special_tokens_of_phi_3_take_the_spaces_after_them() {
    let ids = |name| gguf(&[], json!({ "general.name": name })).encode_raw("<e> a<s> a").unwrap();
    assert_eq!((ids("Phi-3 Mini"), ids("Other")), (vec![1, 2, 0, 5, 2], vec![1, 5, 2, 0, 5, 2]));
}

#[test]
fn gguf_tokens_end_an_answer_by_their_role_or_their_text() {
    let stops = |tokens: &[&str], changes| gguf(tokens, changes).stop_tokens().to_vec();
    assert_eq!(
        stops(&["<end_of_turn>", "</s>", "<|file_sep|>", "<|fim_prefix|>", "<|end|>"], json!({})),
        [1, 6, 7, 8, 10]
    );
    assert_eq!(stops(&["<|fim_pad|>"], json!({ "fim_pad_token_id": 3, "eot_token_id": 4 })), [1, 3, 4]);
    assert_eq!(stops(&["<|end|>", "<|return|>", "<|call|>"], json!({})), [1, 7, 8]);
    assert_eq!(stops(&[], json!({ "model": "llama", "eos_token_id": 99 })), [2]);
}

#[test]
fn a_gguf_template_may_be_a_name() {
    let tokens = ["[", "]", "/", "I", "N", "S", "T", "Ċ"];
    let [known, unknown] =
        ["mistral-v3", "other"].map(|name| gguf(&tokens, json!({ "tokenizer.chat_template": name })));
    assert_eq!(streamed(&known, &known.encode_chat(Some("a"), "b").unwrap()), "[INST] a\n\nb[/INST]");
    assert!(unknown.encode_chat(None, "a").unwrap_err().to_string().contains("--raw"));
}

#[test]
fn a_guess_at_the_family_is_a_warning() {
    for missing in [Value::Null, json!("")] {
        let tokenizer = gguf(&[], json!({ "pre": missing }));
        assert!(matches!(tokenizer.warnings(), [only] if only.contains("`tokenizer.ggml.pre` is missing")));
    }
    for changes in [json!({ "pre": "default" }), json!({ "pre": null, "model": "llama" })] {
        assert!(gguf(&[], changes).warnings().is_empty());
    }
}

#[test]
fn a_stream_keeps_the_first_space_and_the_bytes_around_a_broken_one() {
    let tokens = ["▁b", "▁▁", "<0xE2>", "<0x0A>", "<0xC3>", "<0xA9>"];
    let description = |decoder: Value| {
        let vocabulary = Value::from_iter(tokens.into_iter().zip(6..));
        json!({ "model": { "type": "BPE", "vocab": vocabulary, "merges": [] }, "decoder": decoder })
            .to_string()
    };
    let spaces = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first" });
    let folder = |decoder| tokenizer(&[("tokenizer.json", &description(decoder))]);
    let with_bytes = json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " }, { "type": "ByteFallback" },
        { "type": "Fuse" }, { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
    ] });
    for tokenizer in [gguf(&tokens, json!({ "model": "llama" })), folder(with_bytes)] {
        assert_eq!(streamed(&tokenizer, &[6, 6]), " b b");
        assert_eq!(streamed(&tokenizer, &[8, 9, 10, 11, 6]), "\u{FFFD}\né b");
    }
    assert_eq!(streamed(&folder(spaces), &[7, 6]), "   b");
}

#[test]
fn an_added_token_streams_as_it_is_spelled() {
    assert_eq!(streamed(&gguf(&["<é>"], json!({ "token_type": [3, 3, 1, 1, 1, 1, 4] })), &[5, 6]), " <é>");
}
