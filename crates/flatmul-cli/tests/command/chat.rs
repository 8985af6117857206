//! `flatmul chat` with piped input. `terminal` has the tests with keys.

use serde_json::{Value, json};

use crate::scripted::{END, Floats};
use crate::{Shell, answers};

#[test]
fn each_turn_answers_the_whole_conversation_and_keeps_the_cache() {
    let shell = Shell::new();
    Floats::random(json!({})).save(&shell);
    let flags = "--model model --json --system Be-brief --max-tokens 8 --temperature 1 --seed 2";
    let first = "<|end|>".repeat(20);
    let (code, out, said) =
        shell.piped(&format!("chat {flags}"), format!("\u{FEFF}{first}\r\n\r\ngone\n/undo\ntwo"));
    let turns = answers(&out);
    assert_eq!((code, turns.len()), (0, 3), "{said}");

    let messages = [("user", json!(first)), ("assistant", turns[0]["text"].clone()), ("user", json!("two"))];
    let messages = messages.map(|(role, content)| json!({ "role": role, "content": content }));
    let file = format!("{}\n{}", json!({ "prompt": first }), json!({ "messages": messages }));
    let expected = answers(&shell.piped(&format!("generate --prompts - {flags}"), file).1);
    assert_eq!([&turns[0], &turns[2]], [&expected[0], &expected[1]]);
    let reused = |line| serde_json::from_str::<Value>(line).unwrap()["reused"].as_u64().unwrap();
    assert!(matches!(Vec::from_iter(out.lines().map(reused))[..], [0, (128..), (128..)]), "{out}");
}

#[test]
fn a_piped_chat_ends_at_the_line_that_overfills_the_context() {
    let shell = Shell::new();
    Floats::scripted(&[10, 111, 107, END], 1.0).save(&shell);
    let line = "chat --model model --cache-tokens 50";
    let (code, out, said) = shell.piped(line, "a\nb\nc\nd\n");
    assert!(
        code == 1 && out == "ok\nok\n" && said.contains("line 3: the prompt is too long"),
        "{out}: {said}"
    );
    let (code, out, _) = shell.piped(line, "a\nb\n/clear\nc\n/exit\nd\n");
    assert_eq!((code, out.as_str()), (0, "ok\nok\nok\n"));

    shell.write("model/tokenizer_config.json", "{}");
    assert!(shell.piped(line, "a").2.contains("no chat template"));
}
