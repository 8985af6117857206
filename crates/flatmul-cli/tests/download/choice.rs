//! What a name stands for does not depend on what is cached.

use std::fs;

use serde_json::{Map, json};

use crate::hub::{COMMIT, Hashes, Hub, Response, WEIGHTS, assert_fails, hash};

/// These files are no models, so the error shows which one was taken.
fn add_gguf_files(hub: &Hub) {
    for name in ["m-Q8_0.gguf", "m-Q4_K_M.gguf", "UD/my m-UD-Q4_K_M.gguf"] {
        hub.add(name, &format!("GGUF {name}"));
    }
}

#[test]
fn a_cached_gguf_file_does_not_stand_in_for_another_choice() {
    let hub = Hub::new(Hashes::InTree);
    add_gguf_files(&hub);
    assert_fails(hub.online("owner/name:q8_0"), &["c0ffee", "m-Q8_0.gguf"]);
    assert_fails(hub.offline("owner/name"), &["is not whole", "config.json is missing"]);
    assert_eq!(hub.online("owner/name").unwrap(), hub.online("model").unwrap());
    for name in ["owner/name:q8_0", "owner/name/m-Q8_0.gguf"] {
        assert_fails(hub.offline(name), &["c0ffee", "m-Q8_0.gguf"]);
    }
    assert_fails(hub.online("owner/name:q5_0"), &["name one of", "m-Q8_0.gguf"]);

    assert_fails(hub.online("owner/name:UD-Q4_K_M"), &["c0ffee", "my m-UD-Q4_K_M.gguf"]);
    assert_eq!(fs::read(hub.cached("UD/my m-UD-Q4_K_M.gguf")).unwrap(), hub.file("UD/my m-UD-Q4_K_M.gguf"));
    assert_fails(hub.offline("owner/name:Q4_K_M"), &["is not whole", "m-Q4_K_M.gguf is missing"]);
    assert_fails(hub.online("owner/name:Q4_K_M"), &["c0ffee", "m-Q4_K_M.gguf"]);
}

#[test]
fn without_a_listing_a_gguf_file_runs_only_if_it_is_surely_meant() {
    let hub = Hub::new(Hashes::InTree);
    hub.plant("m-Q8_0.gguf", b"GGUF");
    assert_fails(hub.offline("owner/name"), &["is not whole", "owner/name/m-Q8_0.gguf"]);
    hub.plant("m-UD-Q4_K_M.gguf", b"GGUF");
    assert_fails(hub.offline("owner/name:Q4_K_M"), &["is not whole", "owner/name/m-UD-Q4_K_M.gguf"]);
    assert_fails(hub.offline("owner/name:Q8_0"), &["c0ffee", "m-Q8_0.gguf"]);
}

#[test]
fn a_snapshot_that_another_client_left_unfinished_is_completed_or_refused() {
    let hub = Hub::new(Hashes::InTree);
    let right = hub.online("model").unwrap();
    hub.plant_all();
    assert_eq!(hub.offline("owner/name").unwrap(), right);
    hub.spoil(|_, response| *response = Response::new(503, ""));
    assert_eq!(hub.online("owner/name").unwrap(), right);

    hub.plant("tokenizer_config.json", b"{}");
    assert_fails(hub.offline("owner/name"), &["chat_template.jinja is missing", "name the folder"]);
    fs::remove_file(hub.cached("tokenizer_config.json")).unwrap();
    assert_fails(hub.offline("owner/name"), &["tokenizer_config.json is missing", "HF_HUB_OFFLINE"]);
    assert_fails(hub.online("owner/name"), &["tokenizer_config.json is missing", "503"]);
    hub.mend();
    assert_eq!(hub.online("owner/name").unwrap(), right);
}

#[test]
fn the_listing_of_huggingface_hub_spares_the_network() {
    let hub = Hub::new(Hashes::InTree);
    hub.add("chat_template.jinja", "{{ messages[0].content }}");
    hub.plant_all();
    let entry = |(name, bytes): (&String, &Vec<u8>)| {
        let mut entry = json!({ "size": bytes.len(), "blob_id": hash("", bytes) });
        if name == WEIGHTS {
            entry["lfs_sha256"] = hash(name, bytes).into();
        }
        (name.clone(), entry)
    };
    let tree = json!({ "format_version": 1, "files": Map::from_iter(hub.state.lock().unwrap().files.iter().map(entry)) });
    fs::create_dir(hub.repository().join("trees")).unwrap();
    fs::write(hub.repository().join(format!("trees/{COMMIT}.json")), tree.to_string()).unwrap();
    hub.online("owner/name").unwrap();
    assert!(hub.requests().is_empty());
    fs::remove_file(hub.cached("chat_template.jinja")).unwrap();
    assert_fails(hub.offline("owner/name"), &["chat_template.jinja is missing"]);
}

#[cfg(unix)]
#[test]
fn links_and_marks_of_absence_are_believed_offline() {
    let hub = Hub::new(Hashes::InTree);
    hub.plant_all();
    let (blobs, marks) = (hub.repository().join("blobs"), hub.repository().join(".no_exist").join(COMMIT));
    let blob = blobs.join(hash(WEIGHTS, &hub.file(WEIGHTS)));
    fs::create_dir(blobs).unwrap();
    fs::rename(hub.cached(WEIGHTS), &blob).unwrap();
    std::os::unix::fs::symlink(&blob, hub.cached(WEIGHTS)).unwrap();
    assert_fails(hub.offline("owner/name"), &["generation_config.json is missing", "name the folder"]);

    fs::create_dir_all(&marks).unwrap();
    fs::write(marks.join("generation_config.json"), "").unwrap();
    hub.offline("owner/name").unwrap();
    fs::write(blob, &hub.file(WEIGHTS)[1..]).unwrap();
    assert_fails(hub.offline("owner/name"), &["model.safetensors is damaged", "hash"]);
}

#[test]
fn quantize_copies_the_files_that_running_does_not_fetch() {
    let hub = Hub::new(Hashes::InTree);
    hub.add("LICENSE", "Anybody may use it.");
    hub.online("owner/name").unwrap();
    assert!(!hub.cached("LICENSE").exists());
    for (out, offline, said) in [("lean", "1", "LICENSE is missing"), ("out", "0", "downloading LICENSE")] {
        let mut command = hub.command(env!("CARGO_BIN_EXE_flatmul"));
        command.args(["quantize", "owner/name", "--out", out]).env("HF_HUB_OFFLINE", offline);
        let output = command.output().unwrap();
        assert!(output.status.success() && String::from_utf8(output.stderr).unwrap().contains(said));
    }
    assert_eq!(fs::read(hub.home.path().join("out/LICENSE")).unwrap(), hub.file("LICENSE"));
}
