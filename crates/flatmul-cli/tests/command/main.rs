//! The command as users run it: its flags, its JSON and its errors.

mod batch;
mod chat;
mod decoding;
mod eval;
mod metal;
mod scripted;
#[cfg(unix)]
mod terminal;
mod weights;

use std::fs;
use std::io::Read;
use std::process::{Child, Command, Output, Stdio};

use flatmul_llm::checkpoint::random;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Runs the command in a folder where `model` is a checkpoint with random weights.
struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        random::write(&folder.path().join("model"), &random::preset("tiny").unwrap(), 0, |_| None).unwrap();
        Self(folder)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flatmul"));
        command.args(line.split(' ')).current_dir(&self.0).env("HF_HUB_OFFLINE", "1");
        command.env("HF_HOME", self.0.path());
        command
    }

    fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    /// Runs a line on the CPU with this standard input, and gives its exit code, its output and what else it said.
    fn piped(&self, line: &str, input: impl AsRef<[u8]>) -> (i32, String, String) {
        self.write("input", input);
        let input = fs::File::open(self.0.path().join("input")).unwrap();
        let output = self.command(&format!("{line} --device cpu")).stdin(input).output().unwrap();
        let [out, said] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        (output.status.code().unwrap(), out, said)
    }

    /// A `quantize` that has begun to write. Its report fills the pipe, so it cannot end while nobody reads.
    fn start_quantizing(&self, out: &str) -> Child {
        let mut config = random::preset("tiny").unwrap();
        for (key, size) in [("num_hidden_layers", 400), ("hidden_size", 8), ("intermediate_size", 8)] {
            config[key] = size.into();
        }
        let deep = self.0.path().join("deep");
        if !deep.exists() {
            random::write(&deep, &config, 0, |_| None).unwrap();
        }
        let mut command = self.command(&format!("quantize deep --out {out}"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        child
    }

    /// The names in a folder, in order.
    fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.path().join(folder)).unwrap();
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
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

/// Each line of JSON, with only what must not depend on how the answer was computed.
fn answers(out: &str) -> Vec<Value> {
    let essence = |line| {
        let object: Value = serde_json::from_str(line).unwrap();
        let keys = ["text", "tokens", "logprobs", "prompt_tokens", "finish_reason"];
        Value::from_iter(keys.map(|key| (key, object.get(key).unwrap().clone())))
    };
    out.lines().map(essence).collect()
}

#[test]
fn drafts_and_threads_change_no_output() {
    let shell = Shell::new();
    let keys = "text tokens logprobs prompt_tokens prefill_tokens_per_s decode_tokens_per_s drafted accepted";
    for sampling in [
        "--temperature 0",
        "--temperature 0.8 --top-p 0.9 --seed 3",
        "--temperature 2 --top-k 9 --min-p 0.1 --repetition-penalty 1.3",
    ] {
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
    assert!(fs::read_to_string(shell.0.path().join("plot.svg")).unwrap().contains("</svg>"));
    let attention =
        "bench attention --heads 4/2 --head-dim 64 --keys 512 --sequences 1,3 --queries 3 --mask causal";
    assert_eq!(shell.objects(attention, "device mask kl ql sequences kernel us floor_us").len(), 2);
    let paged = "bench attention --keys 512 --queries 3 --mask additive --window 200 --page-size 16 --kv-bits 8 \
                 --sequences 2 --prompt 5";
    assert_eq!(
        shell.objects(paged, "device mask kl ql sequences prompt tokens kernel us floor_us")[0]["tokens"],
        8
    );
    let recurrent = "bench recurrent --key-heads 1 --value-heads 2 --head-dim 32 --rows 3";
    assert_eq!(shell.objects(recurrent, "device sequences m kernel us floor_us").len(), 1);
    let model = "bench model --model random:tiny --context 16 --rows 1,4 --draft dflash --prompt 9";
    let cells = shell.objects(model, "device us");
    assert_eq!([&cells[0]["m"], &cells[1]["m"], &cells[2]["guesses"], &cells[3]["prompt"]], [1, 4, 15, 9]);
}

#[test]
fn test_explain_and_devices_report() {
    let shell = Shell::new();
    for line in shell.objects("test vectors --light", "kernel cases failed") {
        assert!(line["cases"].as_u64() > Some(0) && line["failed"] == 0, "{line}");
    }
    shell.objects("explain matmul --shapes 4096x4096 --rows 8", "kernel");
    shell.objects("explain attention --keys 1024 --queries 9", "kernel");
    let devices = shell.objects("devices", "device");
    assert!(["cpu", "wgpu"].iter().all(|name| devices.iter().any(|line| line["device"] == *name)));
    let metal = String::from_utf8(shell.run("explain matmul --rows 8 --emit msl").stdout).unwrap();
    assert!(metal.starts_with("// matmul") && metal.contains("#include <metal_stdlib>"), "{metal}");
    let gate = String::from_utf8(shell.run("explain kernel silu_gate --emit msl").stdout).unwrap();
    assert!(gate.starts_with("// the kernel silu_gate") && gate.contains("op_sigmoid("), "{gate}");
}

#[test]
fn bad_input_gets_one_message_that_names_the_cause() {
    let shell = Shell::new();
    let long = format!("generate {} --model model", "a".repeat(100_000));
    for (line, code, cause) in [
        ("generate hi --model nobody/nothing", 1, "nobody/nothing"),
        ("generate hi --model model --draft mtp", 1, "MTP"),
        ("generate hi --model model --kv-bits 5", 2, "4 or 8 bits"),
        ("bench attention --keys 100 --page-size 16", 1, "whole pages"),
        ("generate hi --model ./absent", 1, "absent"),
        ("generate hi --model model --device cuda:99", 1, "cuda:99"),
        ("explain kernel nonesuch", 1, "the kernels are rms_norm"),
        ("explain matmul --device cpu --emit wgsl", 1, "need the wgpu device"),
        ("generate hi --model model --temperature -1", 1, "temperature"),
        ("generate hi --model model --min-p 2", 1, "min-p must be from 0 to 1"),
        ("chat --model model --repetition-penalty 0", 1, "above 0"),
        ("generate hi --model model --top-k -2", 2, "--top-k"),
        ("generate hi --model model --cache-tokens 8", 1, "--cache-tokens"),
        ("generate --model model --prompts absent.jsonl", 1, "absent.jsonl"),
        ("generate --model model --prompts -", 1, "standard input holds no request"),
        ("generate hi --model model --prompts -", 2, "cannot be used with"),
        ("generate --model model --prompts - --max-batch 0", 2, "--max-batch"),
        (&long, 1, "context"),
        ("generate --model model", 1, "the prompt is empty"),
        ("generate --model model --prompt-file absent.txt", 1, "absent.txt"),
        ("generate --model model --prompt-file model/model.safetensors", 1, "not UTF-8"),
        (&long.replacen(&"a".repeat(98_000), "", 1), 1, "context holds 1024"),
        ("generate hi --model model --prompt-file a", 2, "cannot be used with"),
        ("generate hi --model model --raw --system a", 2, "cannot be used with"),
        ("generate hi --model absent.gguf", 1, "no file or folder absent.gguf"),
        ("generate hi --model model/config.json", 1, "is not a model"),
        ("quantize model --out model", 1, "model is not empty"),
        ("quantize model --out model/config.json", 1, "model/config.json"),
        ("quantize model --out new --format q4_k", 1, "mlx-lm does not read q4_k"),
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

#[test]
fn a_prompt_is_the_same_from_an_argument_a_file_or_standard_input() {
    let shell = Shell::new();
    let line = "generate --model model --max-tokens 1 --system Sois-bref";
    let expected = shell.objects(&format!("{line} é\nb"), "prompt_tokens").remove(0)["prompt_tokens"].take();
    assert!(expected.to_string().contains(json!(b"system\nSois-bref").to_string().trim_matches(['[', ']'])));
    for text in ["é\nb", "é\nb\n", "\u{FEFF}é\r\nb\r\n"] {
        let path = shell.0.path().join("mon modèle.txt");
        fs::write(&path, text).unwrap();
        let command = |flags: &str| shell.command(&format!("{line} --device cpu --json{flags}"));
        let piped = |flags| command(flags).stdin(fs::File::open(&path).unwrap()).output();
        for output in [command(" --prompt-file").arg(&path).output(), piped(""), piped(" -")] {
            let object: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
            assert_eq!(object["prompt_tokens"], expected, "{text:?}");
        }
    }
}

#[test]
fn a_closed_pipe_ends_an_answer_quietly_and_does_not_stop_quantizing() {
    let shell = Shell::new();
    for (line, said) in
        [("generate hi --model model --device cpu", ""), ("quantize model --out new", "wrote new\n")]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = shell.command(&format!("{line} --format affine4-g64")).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), String::from_utf8_lossy(&output.stderr).as_ref()), (Some(0), said));
    }
    assert!(shell.names("new").contains(&"config.json".to_owned()));
}

#[test]
fn a_quantized_checkpoint_answers_as_quantizing_on_load_does() {
    let shell = Shell::new();
    fs::create_dir(shell.0.path().join("empty")).unwrap();
    for (format, out, most) in [("affine4-g64", "new/été", 0.1), ("mxfp8", "empty", 0.04)] {
        let layers = shell
            .objects(&format!("quantize model --format {format} --out {out}"), "layer format shape error");
        assert_eq!(layers.len(), 16);
        for layer in layers {
            assert!(
                layer["format"] == format && (most / 2.0..most).contains(&layer["error"].as_f64().unwrap()),
                "{layer}"
            );
        }
        assert_eq!(shell.names(out), shell.names("model"));
        let answer =
            |flags: &str| shell.objects(&format!("generate hi --max-tokens 8 {flags}"), "logprobs").remove(0);
        assert_eq!(
            answer(&format!("--model {out}"))["logprobs"],
            answer(&format!("--model model --format {format}"))["logprobs"]
        );
    }
    assert!(
        String::from_utf8_lossy(&shell.run("quantize empty --out again").stderr)
            .contains("already quantized")
    );
    assert_eq!(shell.names(""), ["empty", "model", "new"]);
}

#[cfg(unix)]
#[test]
fn quantizing_that_fails_or_is_interrupted_leaves_nothing() {
    use std::os::unix::process::ExitStatusExt;

    let shell = Shell::new();
    // A limit on the size of files stands in for a full disk.
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        r#"trap '' XFSZ; ulimit -f 100; exec "$0" quantize model --out new"#,
        env!("CARGO_BIN_EXE_flatmul"),
    ]);
    let output = limited.current_dir(&shell.0).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && message.contains("cannot write new: model.safetensors"),
        "{message}"
    );
    assert_eq!(shell.names(""), ["model"]);

    let child = shell.start_quantizing("new");
    assert!(
        Command::new("sh").args(["-c", "kill -INT $0", &child.id().to_string()]).status().unwrap().success()
    );
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.signal() == Some(2) && said.lines().all(|line| line.starts_with("format auto")),
        "{said}"
    );
    assert_eq!(shell.names(""), ["deep", "model"]);
}

#[test]
fn quantizing_again_clears_away_a_killed_run_but_not_a_living_one() {
    let shell = Shell::new();
    fs::create_dir(shell.0.path().join("empty")).unwrap();
    for out in ["empty", "new"] {
        let (mut child, line) = (shell.start_quantizing(out), format!("quantize model --out {out}"));
        let rival = String::from_utf8(shell.run(&line).stderr).unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
        shell.objects(&line, "layer");
        assert_eq!(shell.names(out), shell.names("model"));
        assert!(rival.contains("another `flatmul quantize` is writing"), "{rival}");
    }
    assert_eq!(shell.names(""), ["deep", "empty", "model", "new"]);
}
