//! Control characters stay text on a terminal, and reach a pipe as they are.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::ptr::null_mut;

use serde_json::{Value, json};

use crate::Shell;
use crate::scripted::{END, Floats};

/// What a line writes to a terminal that is both its standard output and its standard error.
fn on_terminal(shell: &Shell, line: &str) -> String {
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: both places are valid, and the other arguments may be null.
    assert_eq!(unsafe { libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut()) }, 0);
    // SAFETY: the descriptors are open, and nothing else owns them.
    let [mut ours, theirs] = [ours, theirs].map(|descriptor| unsafe { File::from_raw_fd(descriptor) });
    // The output is short, so the terminal holds all of it until we read.
    let copy = || theirs.try_clone().unwrap();
    shell.command(line).stdout(copy()).stderr(copy()).status().unwrap();
    // Other tests' children may have inherited the descriptors, so a mark ends the text, and not their closing.
    copy().write_all(b"<end>").unwrap();
    let (mut shown, mut byte) = (Vec::new(), [0]);
    while !shown.ends_with(b"<end>") {
        ours.read_exact(&mut byte).unwrap();
        shown.extend(byte);
    }
    // The terminal itself puts a carriage return before each line feed.
    let shown = String::from_utf8(shown).unwrap().replace("\r\n", "\n");
    assert!(!shown.contains(|c: char| c.is_control() && !"\n\t".contains(c)), "{line:?}: {shown:?}");
    shown
}

#[test]
fn control_characters_in_an_answer() {
    let (shell, text) = (Shell::new(), "\x1b[H\u{9b}\x7f\t\r\n");
    let chain = Vec::from_iter(format!("a{text}").bytes().map(usize::from).chain([END]));
    Floats::scripted(&chain, 1.0).save(&shell);
    let line = "generate a --raw --model model --device cpu";
    assert!(on_terminal(&shell, line).contains("\\u001b[H\\u009b\\u007f\t\n"));
    assert_eq!(String::from_utf8(shell.run(line).stdout).unwrap(), format!("{text}\n"));
    let shown = on_terminal(&shell, &format!("{line} --json"));
    let object = shown.lines().find(|line| line.starts_with('{')).unwrap();
    assert_eq!(serde_json::from_str::<Value>(object).unwrap()["text"], text);
}

#[test]
fn control_characters_in_names_settings_and_arguments() {
    const TEXT: &str = "x\x1b[2J\x07\ry";
    let shell = Shell::new();
    let check = |line: &str| {
        assert!(on_terminal(&shell, line).contains("x\\u001b[2J\\u0007\\u000dy"), "{line:?}");
        assert!(String::from_utf8(shell.run(line).stderr).unwrap().contains(TEXT), "{line:?}");
    };
    let mut model = Floats::random(json!({}));
    check(&format!("test {TEXT} --device cpu"));
    check(&format!("bench matmul --rows {TEXT}"));
    check(&format!("devices --{TEXT}"));

    model.config["hidden_act"] = TEXT.into();
    model.save(&shell);
    check("generate a --model model --device cpu");

    Floats::random(json!({})).save(&shell);
    fs::remove_file(shell.0.path().join("model/model.safetensors")).unwrap();
    let index = json!({ "weight_map": { "a": TEXT } }).to_string();
    fs::write(shell.0.path().join("model/model.safetensors.index.json"), index).unwrap();
    check("quantize model --out new");
}
