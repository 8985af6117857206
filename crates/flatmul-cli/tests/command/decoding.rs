//! Stop strings, the reason why an answer ends, and the settings that a model brings.

use serde_json::json;

use crate::scripted::{END, Floats};
use crate::{Shell, answers};

#[test]
fn an_answer_ends_before_a_stop_string_and_says_why_it_ended() {
    let shell = Shell::new();
    Floats::scripted(&[&b"abc-ef".map(usize::from)[..], &[END]].concat(), 1.0).save(&shell);
    for (flags, text, tokens, reason) in [
        ("--stop x", "bc-ef", 6, "stop"),
        ("--stop -e --stop f", "bc", 4, "stop"),
        ("--stop -e --draft model --draft-tokens 5", "bc", 4, "stop"),
        ("--stop -e --max-tokens 4", "bc", 4, "stop"),
        ("--stop -e --max-tokens 3", "bc-", 3, "length"),
        ("--max-tokens 0", "", 0, "length"),
        ("--cache-tokens 3", "bc", 2, "context"),
    ] {
        let line = format!("generate a --raw --model model {flags}");
        let answer = shell.objects(&line, "text").remove(0);
        assert_eq!([&answer["text"], &answer["finish_reason"]], [text, reason], "{flags}");
        assert_eq!(["tokens", "logprobs"].map(|key| answer[key].as_array().unwrap().len()), [tokens; 2]);
        assert_eq!(shell.piped(&line, "").1, format!("{text}\n"), "{flags}");
    }
}

#[test]
fn the_models_settings_are_defaults_and_one_note_names_those_that_count() {
    let shell = Shell::new();
    Floats::random(json!({})).save(&shell);
    let run = |model: &str, flags: &str| {
        let line = format!("generate abcabc --raw --max-tokens 40 --json --model {model} {flags}");
        let (_, out, said) = shell.piped(&line, "");
        let notes = said.lines().filter_map(|line| line.strip_prefix("using the model's own settings: "));
        (answers(&out).remove(0), notes.collect::<String>())
    };
    let all = "--top-k 30 --top-p 0.9 --min-p 0.05 --repetition-penalty 3";
    let [greedy, penalized, free, limited] =
        ["--seed 0", "--repetition-penalty 3", "--temperature 4", &format!("--temperature 4 {all}")]
            .map(|flags| run("model", flags).0);
    assert!(greedy != penalized && free != limited);

    let settings = json!({
        "do_sample": true, "temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 3,
    });
    shell.write("model/generation_config.json", settings.to_string());
    assert_eq!(run("model", "--seed 0"), (penalized, "--repetition-penalty 3".into()));
    assert_eq!(run("model", "--repetition-penalty 1"), (greedy, String::new()));
    let off = "--temperature 4 --top-k 0 --top-p 1 --min-p 0 --repetition-penalty 1";
    assert_eq!(run("model", off), (free, String::new()));
    shell.objects("quantize model --out new", "layer");
    assert_eq!(run("new", "--temperature 4"), (limited, all.into()));
}

#[test]
fn stop_flags_replace_the_models_stop_strings() {
    let shell = Shell::new();
    Floats::scripted(&[97, 98, 99, 100, END], 1.0).save(&shell);
    shell.write("model/generation_config.json", r#"{"stop_strings": "c"}"#);
    for (flags, text) in [("", "b\n"), (" --stop d", "bc\n"), (" --stop=", "bcd\n")] {
        let (_, out, said) = shell.piped(&format!("generate a --raw --model model{flags}"), "");
        assert_eq!((out.as_str(), said.contains(r#"settings: --stop "c""#)), (text, flags.is_empty()));
    }
}
