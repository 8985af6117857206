//! The command on a terminal: control characters stay text, and a chat takes keys.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::ptr::null_mut;
use std::thread::JoinHandle;

use serde_json::{Value, json};

use crate::Shell;
use crate::scripted::{END, Floats};

/// A new terminal: the user's side of it, and the command's.
fn open_terminal() -> [File; 2] {
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: both places are valid, and the other arguments may be null.
    assert_eq!(unsafe { libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut()) }, 0);
    // SAFETY: the descriptors are open, and nothing else owns them.
    [ours, theirs].map(|descriptor| unsafe { File::from_raw_fd(descriptor) })
}

/// What a line writes to a terminal that is both its standard output and its standard error.
fn on_terminal(shell: &Shell, line: &str) -> String {
    let [mut ours, theirs] = open_terminal();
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

/// A user who types at a command. The terminal is the command's own, so Ctrl-C sends it a real signal.
struct Typist {
    terminal: File,
    exit_code: JoinHandle<Option<i32>>,
}

impl Typist {
    fn start(shell: &Shell, line: &str) -> Self {
        let ([terminal, mut theirs], mut command) = (open_terminal(), shell.command(line));
        let copy = || theirs.try_clone().unwrap();
        command.env("TERM", "xterm").stdin(copy()).stdout(copy()).stderr(copy());
        // SAFETY: these two system calls take no lock and allocate nothing, so they may follow a fork.
        unsafe {
            command.pre_exec(|| match libc::setsid() < 0 || libc::ioctl(0, libc::TIOCSCTTY as _, 0) < 0 {
                true => Err(std::io::Error::last_os_error()),
                false => Ok(()),
            })
        };
        let mut child = command.spawn().unwrap();
        let exit_code = std::thread::spawn(move || {
            let status = child.wait().unwrap();
            // This wakes a reader that still waits. Some systems have closed the terminal by now, which does so too.
            let _ = theirs.write_all(b"<end>");
            status.code()
        });
        Self { terminal, exit_code }
    }

    /// Types `keys`, and gives what the terminal then shows, up to `awaited`.
    fn types(&mut self, keys: &str, awaited: &str) -> String {
        self.terminal.write_all(keys.as_bytes()).unwrap();
        let (mut shown, mut byte) = (String::new(), [0]);
        while !shown.ends_with(awaited) {
            self.terminal.read_exact(&mut byte).unwrap();
            shown.push(byte[0].into());
            assert!(!shown.ends_with("<end>"), "it ended before it showed {awaited:?}: {shown:?}");
        }
        shown
    }

    /// Types `keys`, and gives what the terminal shows up to the next prompt, which follows the end of a line.
    fn enters(&mut self, keys: &str) -> String {
        self.types(keys, "\x1b[?2004l") + &self.types("", "> ")
    }

    fn ends_with_ctrl_d(mut self) {
        self.types("\x04", "\n");
        assert_eq!(self.exit_code.join().unwrap(), Some(0));
    }
}

#[test]
fn ctrl_c_ends_an_answer_and_not_the_chat() {
    let shell = Shell::new();
    // The answer never stops, and is longer than what the terminal holds while we do not read.
    let mut model = Floats::scripted(&b"\naba".map(usize::from), 1.0);
    model.config["max_position_embeddings"] = 100_000.into();
    model.save(&shell);
    let mut typist = Typist::start(&shell, "chat --model model --device cpu --max-tokens 100000");
    typist.types("", "> ");
    for _ in 0..2 {
        typist.types("hi\r", "abab");
        assert!(!typist.types("\x03", "> ").contains("cut off"));
    }
    assert!(typist.enters("unsent\x03").contains("Ctrl-D"));
    assert!(typist.enters("/undo\r").contains("end of turn 1"));
    typist.ends_with_ctrl_d();
}

#[test]
fn a_chat_edits_lines_and_loses_nothing_to_a_full_context() {
    let shell = Shell::new();
    Floats::scripted(&[10, 111, 107, END], 1.0).save(&shell);
    let mut typist = Typist::start(&shell, "chat --model model --device cpu --json --cache-tokens 64");
    typist.types("", "> ");
    let mut prompt_after = |keys: &str| {
        let shown = typist.enters(keys);
        let Some(start) = shown.find('{') else { return shown };
        let object: Value = serde_json::from_str(shown[start..].lines().next().unwrap()).unwrap();
        let tokens = object["prompt_tokens"].as_array().unwrap().iter();
        tokens.map(|token| u8::try_from(token.as_u64().unwrap()).map_or('|', char::from)).collect()
    };
    // Backspace, Ctrl-A for the start of the line, and a paste of two lines.
    assert_eq!(prompt_after("ix\x7f\x01h\r"), "|user\nhi||assistant\n");
    assert!(prompt_after("what is said here overfills it\r").contains("The message was not sent"));
    let two_turns = "|user\nhi||assistant\nok||user\na\nb||assistant\n";
    assert_eq!(prompt_after("\x1b[200~a\rb\x1b[201~\r"), two_turns);
    assert!(prompt_after("/clear\r").contains("empty"));
    // The Up key goes through `/clear` and both lines of the paste.
    assert_eq!(
        prompt_after("\x1b[A\x1b[A\x1b[A\x1b[A\r"),
        "|user\nwhat is said here overfills it||assistant\n"
    );
    typist.ends_with_ctrl_d();
}
