//! Downloads, from a hub on this machine that breaks off once.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Sender, channel};

use flatmul_llm::checkpoint::random;
use tempfile::TempDir;

/// Serves `folder` as every model. The first request for the weights gets half of them; each reports its start.
fn serve(listener: TcpListener, folder: &Path, starts: Sender<usize>) {
    let names = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let files: Vec<_> = names.map(|name| serde_json::json!({ "rfilename": name.to_str() })).collect();
    let listing = serde_json::json!({ "sha": "c0ffee", "siblings": files }).to_string();
    let mut broken = false;
    for mut stream in listener.incoming().map(Result::unwrap) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let name = head[0].split(' ').nth(1).unwrap().split_once("/resolve/c0ffee/").map(|(_, name)| name);
        let body = name.map_or(listing.clone().into(), |name| std::fs::read(folder.join(name)).unwrap());
        let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
        let (start, mut end) = (range.map_or(0, |start| start.parse().unwrap()), body.len());
        let status = if range.is_some() { "206 Partial Content" } else { "200 OK" };
        write!(stream, "HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", end - start)
            .unwrap();
        if name == Some("model.safetensors") {
            starts.send(start).unwrap();
            end /= if std::mem::replace(&mut broken, true) { 1 } else { 2 };
        }
        stream.write_all(&body[start..end]).unwrap();
    }
}

#[test]
fn an_interrupted_download_is_not_taken_for_whole_and_is_resumed() {
    let (home, listener) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (model, endpoint) = (home.path().join("model"), format!("http://{}", listener.local_addr().unwrap()));
    random::write(&model, &random::preset("tiny").unwrap(), 0, |_| None).unwrap();
    std::fs::write(model.join("m-Q8_0.gguf"), "abc").unwrap();
    let (sender, starts) = channel();
    std::thread::spawn(move || serve(listener, &model, sender));
    let generate = |model: &str, offline: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flatmul"));
        command.args(["generate", "hi", "--device", "cpu", "--max-tokens", "8", "--model", model]);
        command
            .current_dir(&home)
            .env("HF_HOME", home.path())
            .env_remove("HF_HUB_CACHE")
            .env_remove("HF_TOKEN");
        command.env("NO_PROXY", "127.0.0.1").env("HF_ENDPOINT", &endpoint).env("HF_HUB_OFFLINE", offline);
        let output = command.output().unwrap();
        if output.status.success() {
            Ok(output.stdout)
        } else {
            Err(String::from_utf8(output.stderr).unwrap())
        }
    };

    assert!(generate("owner/name", "0").unwrap_err().contains("cannot download model.safetensors"));
    assert!(generate("owner/name", "1").unwrap_err().contains("is not whole"));
    let local = generate("model", "1").unwrap();
    assert_eq!(generate("owner/name", "0").unwrap(), local);
    assert_eq!(generate("owner/name", "1").unwrap(), local);
    assert_eq!(starts.try_iter().map(|start| start > 0).collect::<Vec<_>>(), [false, true]);

    // The file is no model, so the error shows which one was fetched, and that it is then found in the cache.
    assert!(generate("owner/name:q8_0", "1").unwrap_err().contains("is not whole"));
    assert!(generate("owner/name:q5_0", "0").unwrap_err().contains("name one of m-Q8_0.gguf"));
    for (name, offline) in
        [("owner/name:q8_0", "0"), ("owner/name:q8_0", "1"), ("owner/name/m-Q8_0.gguf", "1")]
    {
        assert!(
            generate(name, offline).unwrap_err().contains("m-Q8_0.gguf: its 3 bytes are not a GGUF file")
        );
    }
    assert_eq!(generate("owner/name", "1").unwrap(), local);
}
