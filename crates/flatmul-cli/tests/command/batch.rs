//! `generate --prompts`.

use flatmul::DType;
use serde_json::{Value, json};

use crate::scripted::{END, Floats, WIDTH};
use crate::{Shell, answers};

const BATCH: &str = "generate --model model --json --prompts -";

fn small_shell() -> Shell {
    let shell = Shell::new();
    Floats::random(json!({})).save(&shell);
    shell
}

#[test]
fn each_line_gets_the_answer_that_it_gets_alone() {
    let (shell, long) = (small_shell(), "abc".repeat(30));
    let flags = "--system Be-brief --max-tokens 50 --top-k 40 --seed 7";
    let said = |role: &str, content: Value| json!({ "role": role, "content": content });
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
    let requests = [
        (json!({ "prompt": long, "id": 1, "max_tokens": 90 }), format!("{long} --max-tokens 90")),
        (json!({ "prompt": "é", "max_tokens": 2.0, "seed": null }), "é --max-tokens 2".into()),
        (json!({ "prompt": "a", "max_tokens": 0 }), "a --max-tokens 0".into()),
        (json!({ "prompt": long, "temperature": 3 }), format!("{long} --temperature 3")),
        (json!({ "prompt": "a", "temperature": 3, "seed": 1 }), "a --temperature 3 --seed 1".into()),
        (json!({ "prompt": "a", "repetition_penalty": 2 }), "a --repetition-penalty 2".into()),
        (json!({ "messages": [said("user", json!("<|end|>"))] }), "<|end|>".into()),
        (
            json!({ "messages": [said("system", json!("Own")), said("user", parts)] }),
            "a\nb --system Own".into(),
        ),
    ];
    let alone = requests.each_ref().map(|(_, own)| {
        let shared = Vec::from_iter(flags.split(' '));
        let shared = shared.chunks(2).filter(|flag| !own.contains(flag[0])).map(|flag| flag.join(" "));
        let line = format!("generate {own} --model model --json {}", Vec::from_iter(shared).join(" "));
        answers(&shell.piped(&line, "").1).remove(0)
    });
    let file = requests.map(|(request, _)| format!("{request}\n")).concat();
    for how in ["--max-batch 1", "--max-batch 3 --draft ngram", "--max-batch 8 --cache-tokens 256"] {
        let (code, out, said) = shell.piped(&format!("{BATCH} {flags} {how}"), &file);
        assert_eq!((code, answers(&out)), (0, alone.to_vec()), "{how}: {said}");
        assert!(said.contains("ignoring `id`") && said.contains("8 requests in"), "{said}");
        assert_eq!(said.contains("computed again"), how.contains("cache"), "{said}");
    }
}

#[test]
fn answers_keep_their_order_behind_one_that_is_long() {
    let shell = Shell::new();
    Floats::scripted(&b"abcda".map(usize::from), 1.0).save(&shell);
    // More short requests than may wait for the first. A stop string ends each, which the engine does not see.
    let short = |index: usize| [("a", "c", "b"), ("b", "a", "cd"), ("c", "d", "")][index % 3];
    let mut file = json!({ "prompt": "a", "max_tokens": 400 }).to_string();
    file.extend(
        (0..80)
            .map(short)
            .map(|(prompt, stop, _)| format!("\n{}", json!({ "prompt": prompt, "stop": stop }))),
    );
    let texts = ["bcda".repeat(100)].into_iter().chain((0..80).map(|index| short(index).2.to_owned()));
    let expected =
        String::from_iter((1..).zip(texts).map(|(line, text)| format!("==> line {line} <==\n{text}\n\n")));
    assert_eq!(shell.piped("generate --model model --raw --max-batch 2 --prompts -", file).1, expected);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let (shell, [one, two]) = (small_shell(), [r#"{"prompt": "é\r\n"}"#, r#"{"prompt": "b"}"#]);
    let clean = answers(&shell.piped(&format!("{BATCH} --max-tokens 2"), format!("{one}\n{two}\n")).1);
    assert_eq!(clean.len(), 2);
    for text in [
        format!("\u{FEFF}{one}\r\n{two}\r\n"),
        format!("\u{FEFF}\r\n{one}\n\n \t\r\n{two}\n\n"),
        format!("{one}\n{two}"),
        format!("\u{FEFF}{one}\r\n\u{FEFF}{two}"),
    ] {
        shell.write("été.jsonl", &text);
        let (_, out, _) = shell.piped("generate --model model --json --max-tokens 2 --prompts été.jsonl", "");
        assert_eq!(answers(&out), clean, "{text:?}");
    }
}

#[test]
fn a_bad_line_is_named_before_the_weights_are_loaded() {
    let shell = Shell::new();
    // Loading would fail with another message.
    let mut model = Floats::random(json!({}));
    model.values("model.norm.weight")[0] = f32::NAN;
    model.save(&shell);
    let template = "{{ raise_exception('one at a time') if messages[1] else messages[0].content }}";
    shell.write("model/chat_template.jinja", template);
    let check = |model: &str, line: &[u8], cause: &str| {
        let input = [b"{\"prompt\": \"a\"}\r\n\n", line, b"\n{\"prompt\": \"a\"}"].concat();
        let (code, out, said) = shell.piped(&format!("generate --prompts - --model {model}"), input);
        assert!(
            code == 1 && out.is_empty() && said.contains("input: line 3: ") && said.contains(cause),
            "{cause}: {said}"
        );
    };
    // These are found before the model is even looked for.
    for (line, cause) in [
        (r#"{"prompt": "a",}"#, "trailing comma at column 16"),
        (r#"["a"]"#, "it is a list"),
        (r#"{"text": "a"}"#, "neither `prompt` nor `messages`"),
        (r#"{"prompt": "a", "messages": [{"role": "user", "content": "a"}]}"#, "both"),
        (r#"{"prompt": 1}"#, "`prompt`: it must be a string, not 1"),
        (r#"{"prompt": "a", "max_tokens": -1}"#, "`max_tokens`: it must be a whole number"),
        (r#"{"prompt": "a", "seed": 1e18}"#, "`seed`"),
        (r#"{"prompt": "a", "temperature": "1"}"#, "`temperature`: it must be a number"),
        (r#"{"prompt": "a", "temperature": 1e99}"#, "finite"),
        (r#"{"prompt": "a", "top_p": 2}"#, "`top_p`: top-p must be from 0 to 1"),
        (r#"{"messages": []}"#, "empty"),
        (
            r#"{"messages": [{"role": "human", "content": "a"}]}"#,
            "message 1: `role`: unknown variant `human`",
        ),
        (r#"{"messages": [{"role": "user"}]}"#, "`content`"),
        (r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#, "only parts like"),
        (r#"{"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}"#, "`tool_calls`"),
        (&"a".repeat(5 << 20), "limit of 4 MiB"),
    ] {
        check("./absent", line.as_bytes(), cause);
    }
    check("./absent", b"{\"prompt\": \"\xE9\"}", "not UTF-8");
    let user = json!({ "role": "user", "content": "a" });
    for (line, cause) in [
        (json!({ "prompt": "a".repeat(1024) }), "context holds 1024"),
        (json!({ "messages": [user, user] }), "one at a time"),
    ] {
        check("model", line.to_string().as_bytes(), cause);
    }
}

#[test]
fn a_request_that_overflows_fails_alone() {
    let shell = Shell::new();
    // Only `x` has anything in channel 2, which the MLP blows up.
    let mut model = Floats { dtype: DType::F16, ..Floats::scripted(&[97, 98, 120, END], 1.0) };
    model.values("lm_head.weight").swap(120 * WIDTH + 1, END * WIDTH + 1);
    for layer in ["gate", "up"] {
        model.values(&format!("model.layers.0.mlp.{layer}_proj.weight"))[2] = 100.0;
    }
    model.save(&shell);
    let file = ["a", "x", "a"].map(|prompt| format!("{}\n", json!({ "prompt": prompt }))).concat();
    let (code, out, said) = shell.piped(&format!("{BATCH} --raw"), file);
    let lines = answers(&out);
    assert_eq!(
        json!(Vec::from_iter(lines.iter().map(|line| &line["finish_reason"]))),
        json!(["stop", null, "stop"])
    );
    assert!(
        lines[2]["text"] == "b" && out.lines().nth(1).unwrap().contains(r#""error":"the logits"#),
        "{out}"
    );
    assert!(
        code == 1 && said.contains("line 2 failed") && said.ends_with("1 of 3 requests failed\n"),
        "{said}"
    );
}
