//! Only the hub's own bytes get a name in the cache, and only those run.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::hub::{Hashes, Hub, Response, WEIGHTS, assert_fails, hash};

const LOGIN_PAGE: &str = "<!DOCTYPE html><html>Please sign in</html>";

/// Damage that leaves a file of weights loadable.
fn zero_the_end(bytes: &mut [u8]) {
    let start = bytes.len() - 40_000;
    bytes[start..].fill(0);
}

fn break_off_weights(hub: &Hub) {
    hub.spoil(|request, response| {
        if request.gets(WEIGHTS) {
            response.body.truncate(response.body.len() / 2);
        }
    });
    assert_fails(hub.online("owner/name"), &["cannot download model.safetensors", "broke off", "again"]);
    hub.mend();
    hub.requests();
}

#[test]
fn a_wrong_file_gets_no_name_and_the_next_run_is_right() {
    type Damage = fn(&mut Response);
    let damages: [(&str, Damage); 8] = [
        (WEIGHTS, |response| *response = Response::new(200, LOGIN_PAGE)),
        (WEIGHTS, |response| *response = Response::new(200, "")),
        (WEIGHTS, |response| *response = Response::new(200, &response.body[..response.body.len() - 9])),
        (WEIGHTS, |response| *response = Response::new(200, [&response.body[..], b"more"].concat())),
        ("tokenizer_config.json", |response| *response = Response::new(200, LOGIN_PAGE)),
        ("tokenizer_config.json", |response| *response = Response::new(200, "")),
        (WEIGHTS, |response| zero_the_end(&mut response.body)),
        ("tokenizer_config.json", |response| *response.body.last_mut().unwrap() = b' '),
    ];
    for hashes in [Hashes::InTree, Hashes::InAnswerToHead, Hashes::Nowhere] {
        let hub = Hub::new(hashes);
        // Only a hash shows the last two. Without one, the headers are made to lie too.
        let count = if hashes == Hashes::Nowhere { 6 } else { 8 };
        for (name, damage) in damages.into_iter().take(count) {
            let _ = fs::remove_dir_all(hub.repository());
            hub.spoil(move |request, response| {
                if request.gets(name) || hashes == Hashes::Nowhere && request.is_for(name) {
                    damage(response);
                }
            });
            assert_fails(hub.online("owner/name"), &[name, "is not the file", "try again"]);
            assert!(!hub.cached(name).exists(), "{hashes:?}");
            assert!(!hub.repository().join("blobs").join(hash(name, &hub.file(name))).exists());
        }
        hub.mend();
        let right = hub.online("model").unwrap();
        assert_eq!(hub.online("owner/name").unwrap(), right);
        hub.requests();
        assert_eq!(hub.online("owner/name").unwrap(), right);
        assert!(hub.requests().is_empty(), "{hashes:?}");
    }
}

#[test]
fn a_damaged_file_in_the_cache_is_replaced_and_no_other() {
    for hashes in [Hashes::InTree, Hashes::InAnswerToHead] {
        let hub = Hub::new(hashes);
        let mut damaged = hub.file(WEIGHTS);
        zero_the_end(&mut damaged);
        hub.plant_all();
        hub.plant(WEIGHTS, &damaged);
        hub.plant("model.safetensors.part", b"left over");
        hub.online("owner/name").unwrap();
        assert!(fs::read(hub.cached(WEIGHTS)).unwrap() == hub.file(WEIGHTS));
        assert!(!hub.cached("model.safetensors.part").exists());
        assert!(hub.starts("tokenizer.json").is_empty());

        // The file has passed its check, and then changes.
        hub.plant(WEIGHTS, &damaged);
        File::options()
            .write(true)
            .open(hub.cached(WEIGHTS))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        assert_fails(hub.offline("owner/name"), &["model.safetensors is damaged", "HF_HUB_OFFLINE"]);
        hub.online("owner/name").unwrap();
        assert!(fs::read(hub.cached(WEIGHTS)).unwrap() == hub.file(WEIGHTS));
    }
}

#[test]
fn an_edited_file_is_set_aside() {
    let hub = Hub::new(Hashes::InTree);
    hub.plant_all();
    hub.plant("tokenizer_config.json", b"{}");
    let said = String::from_utf8(hub.generate("owner/name").output().unwrap().stderr).unwrap();
    let kept = said.lines().find_map(|line| line.split_once("is kept as ")).expect(&said).1;
    assert_eq!(fs::read(kept).unwrap(), b"{}");
    assert_eq!(fs::read(hub.cached("tokenizer_config.json")).unwrap(), hub.file("tokenizer_config.json"));
}

#[test]
fn an_interrupted_download_is_not_taken_for_whole_and_is_resumed() {
    for hashes in [Hashes::InTree, Hashes::Nowhere] {
        let hub = Hub::new(hashes);
        break_off_weights(&hub);
        assert_fails(hub.offline("owner/name"), &["is not whole"]);
        // A login page in between costs nothing of what has arrived.
        hub.spoil(|request, response| {
            if request.gets(WEIGHTS) {
                *response = Response::new(200, LOGIN_PAGE).with("content-type", "text/html");
            }
        });
        assert_fails(hub.online("owner/name"), &["web page"]);
        hub.mend();
        hub.online("owner/name").unwrap();
        assert_eq!(hub.starts(WEIGHTS), [hub.file(WEIGHTS).len() / 2 - 1; 2]);
        assert!(fs::read(hub.cached(WEIGHTS)).unwrap() == hub.file(WEIGHTS));
    }
}

#[test]
fn a_download_starts_afresh_if_its_first_part_was_wrong() {
    let hub = Hub::new(Hashes::InTree);
    hub.spoil(|request, response| {
        if request.gets(WEIGHTS) {
            response.body.truncate(100_000);
            zero_the_end(&mut response.body);
        }
    });
    hub.online("owner/name").unwrap_err();
    hub.mend();
    hub.online("owner/name").unwrap();
    assert_eq!(hub.starts(WEIGHTS), [0, 99_999, 0]);
    assert!(fs::read(hub.cached(WEIGHTS)).unwrap() == hub.file(WEIGHTS));
}

#[test]
fn a_server_need_not_know_ranges() {
    for status in [200, 206, 416] {
        let hub = Hub::new(Hashes::InTree);
        break_off_weights(&hub);
        let whole = hub.file(WEIGHTS);
        hub.spoil(move |request, response| {
            if request.start > 0 {
                *response = Response::new(status, &whole[..]).with("content-range", "bytes 0-");
            }
        });
        hub.online("owner/name").unwrap();
        assert!(fs::read(hub.cached(WEIGHTS)).unwrap() == hub.file(WEIGHTS));
    }
}

#[test]
fn downloads_wait_for_the_lock_of_other_clients_and_share_the_work() {
    let hub = Hub::new(Hashes::InTree);
    let locks = hub.home.path().join("hub/.locks/models--owner--name");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(hash(WEIGHTS, &hub.file(WEIGHTS)) + ".lock")).unwrap();
    lock.lock().unwrap();
    let mut runs = [(); 2]
        .map(|()| hub.generate("owner/name").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    for run in &mut runs {
        let mut lines = BufReader::new(run.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with("waiting") && line.ends_with(WEIGHTS)));
    }
    assert!(hub.starts(WEIGHTS).is_empty());
    lock.unlock().unwrap();
    assert!(runs.iter_mut().all(|run| run.wait().unwrap().success()));
    assert_eq!(hub.starts(WEIGHTS), [0]);
}

#[test]
fn a_new_commit_fetches_only_what_changed() {
    let hub = Hub::new(Hashes::InTree);
    hub.plant_all();
    for (commit, name) in [("beef", "generation_config.json"), ("f00d", "special_tokens_map.json")] {
        hub.state.lock().unwrap().commit = commit;
        hub.add(name, &format!("{{\"name\": \"{name}\"}}"));
        hub.online("owner/name").unwrap();
        let requests = hub.requests();
        assert!(requests.iter().all(|request| request.path.starts_with("/api/") || request.gets(name)));
        assert_eq!(fs::read_to_string(hub.repository().join("refs/main")).unwrap(), commit);
        fs::remove_file(hub.repository().join("snapshots").join(commit).join("config.json")).unwrap();
    }
}
