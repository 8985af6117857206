//! The command as users run it: its flags, its JSON and its errors.

use std::process::{Command, Output};

use flatmul_llm::checkpoint::random;
use serde_json::Value;
use tempfile::TempDir;

/// Runs the command in a folder where `model` is a checkpoint with random weights.
struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        random::write(&folder.path().join("model"), &random::preset("tiny").unwrap(), 0, |_| None).unwrap();
        Self(folder)
    }

    fn run(&self, line: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flatmul"));
        command.args(line.split(' ')).current_dir(&self.0).env("HF_HUB_OFFLINE", "1");
        command.env("HF_HOME", self.0.path()).output().unwrap()
    }

    /// The objects that a line prints on the CPU, each of which has these keys.
    fn objects(&self, line: &str, keys: &str) -> Vec<Value> {
        let output = self.run(&format!("{line} --device cpu --json"));
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8(output.stdout).unwrap();
        let objects: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(!objects.is_empty(), "{line} printed nothing");
        for (object, key) in objects.iter().flat_map(|object| keys.split(' ').map(move |key| (object, key))) {
            assert!(object.get(key).is_some(), "{line}: no `{key}` in {object}");
        }
        objects
    }
}

#[test]
fn drafts_and_threads_change_no_output() {
    let shell = Shell::new();
    let keys = "text tokens logprobs prompt_tokens prefill_tokens_per_s decode_tokens_per_s drafted accepted";
    for sampling in ["--temperature 0", "--temperature 0.8 --top-p 0.9 --seed 3"] {
        let line =
            format!("generate abcabcabc --raw --model model --format affine8-g32 --max-tokens 24 {sampling}");
        let plain = shell.objects(&line, keys).remove(0);
        assert_eq!(plain["drafted"], 0);
        for flags in ["--threads 3", "--draft ngram", "--draft model --draft-tokens 4"] {
            let other = shell.objects(&format!("{line} {flags}"), keys).remove(0);
            assert_eq!(
                [&other["tokens"], &other["logprobs"]],
                [&plain["tokens"], &plain["logprobs"]],
                "{flags}"
            );
            assert!(!flags.contains("model") || other["accepted"].as_u64() > Some(0));
        }
    }
}

#[test]
fn benchmarks_print_a_line_for_each_cell() {
    let shell = Shell::new();
    let matmul = "bench matmul --format affine3-g32 --shapes 1024x512 --rows 1..2,9 --dtype f16 \
                  --precision exact --no-dependent-launch --plot plot.svg";
    let cells = shell.objects(matmul, "device format k n m kernel us floor_us");
    assert_eq!(cells.iter().map(|cell| &cell["m"]).collect::<Vec<_>>(), [1, 2, 9]);
    assert!(std::fs::read_to_string(shell.0.path().join("plot.svg")).unwrap().contains("</svg>"));
    let attention = "bench attention --heads 4/2 --head-dim 64 --keys 512 --queries 1,3 --mask causal";
    assert_eq!(shell.objects(attention, "device mask kl ql kernel us floor_us").len(), 2);
    let paged =
        "bench attention --keys 512 --queries 3 --mask additive --window 200 --page-size 16 --kv-bits 8";
    assert_eq!(shell.objects(paged, "device mask kl ql kernel us floor_us").len(), 1);
    let model = "bench model --model random:tiny --context 16 --rows 1,4";
    assert_eq!(shell.objects(model, "device context m us").len(), 2);
}

#[test]
fn test_explain_and_devices_report() {
    let shell = Shell::new();
    for line in shell.objects("test vectors --light", "kernel cases failed") {
        assert!(line["cases"].as_u64() > Some(0) && line["failed"] == 0, "{line}");
    }
    shell.objects("explain matmul --shapes 4096x4096 --rows 8", "kernel");
    shell.objects("explain attention --keys 1024 --queries 9", "kernel");
    assert!(shell.objects("devices", "device").iter().any(|line| line["device"] == "cpu"));
}

#[test]
fn bad_input_gets_one_message_that_names_the_cause() {
    let shell = Shell::new();
    let long = format!("generate {} --model model", "a".repeat(100_000));
    for (line, code, cause) in [
        ("generate hi --model nobody/nothing", 1, "nobody/nothing"),
        ("generate hi --model model --kv-bits 5", 2, "4 or 8 bits"),
        ("bench attention --keys 100 --page-size 16", 1, "whole pages"),
        ("generate hi --model ./absent", 1, "absent"),
        ("generate hi --model model --device cuda:99", 1, "cuda:99"),
        ("generate hi --model model --temperature -1", 1, "temperature"),
        (&long, 1, "context"),
        ("bench matmul --shapes 100x64", 1, "100"),
        ("bench matmul --plot absent/plot.svg", 1, "absent/plot.svg"),
        ("test nothing-has-this-name", 1, "nothing-has-this-name"),
        ("bench matmul --format affine7-g64", 2, "affine7-g64"),
    ] {
        let output = shell.run(line);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "{cause}: {message}");
        assert!(message.matches("error:").count() == 1 && message.contains(cause), "{cause}: {message}");
        assert!(output.stdout.is_empty(), "{cause}");
    }
}
