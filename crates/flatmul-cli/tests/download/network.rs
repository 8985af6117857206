//! Redirects, tokens and proxies, and what is said when a download fails.

use std::fs;

use crate::hub::{Hashes, Hub, Response, WEIGHTS, assert_fails, hash, run};

#[test]
fn the_token_stays_with_the_hub_and_the_hash_comes_from_its_redirect() {
    let hub = Hub::new(Hashes::Nowhere);
    let (store, linked) = (hub.add_server(), hash(WEIGHTS, &hub.file(WEIGHTS)));
    let blob = hub.repository().join("blobs").join(&linked);
    hub.spoil(move |request, response| {
        if request.path.starts_with("/owner") {
            let place = if request.is_for(WEIGHTS) { format!("{store}/store") } else { "/moved".to_owned() };
            *response = Response::new(302, "Found").with("location", &(place + &request.path));
            if request.is_for(WEIGHTS) {
                response.headers.insert("x-linked-etag", format!("\"{linked}\""));
            }
        } else if request.path.starts_with("/store") {
            response.headers.insert("etag", format!("\"{}\"", "a".repeat(64)));
        }
    });
    fs::write(hub.home.path().join("token"), "hf_mock\n").unwrap();
    hub.online("owner/name").unwrap();
    assert!(blob.is_file());
    let requests = hub.requests();
    assert!(requests.iter().any(|request| request.path.starts_with("/store")));
    for request in requests {
        let expected = (!request.path.starts_with("/store")).then_some("hf_mock");
        assert_eq!(request.token.as_deref(), expected, "{}", request.path);
    }
}

#[test]
fn the_proxy_is_that_of_the_scheme_unless_the_host_is_excepted() {
    let hub = Hub::new(Hashes::InTree);
    let proxy = hub.add_server();
    hub.spoil(|_, response| *response = Response::new(404, ""));
    for (variable, exceptions, is_used) in [
        ("HTTP_PROXY", "", true),
        ("HTTPS_PROXY", "", false),
        ("ALL_PROXY", "", true),
        ("HTTP_PROXY", "a, 127.0.0.0/8", false),
    ] {
        run(hub.generate("owner/name").env(variable, &proxy).env("NO_PROXY", exceptions)).unwrap_err();
        // A proxy is sent the whole address.
        assert_eq!(hub.requests()[0].path.starts_with("http://"), is_used, "{variable} {exceptions}");
    }
}

#[test]
fn each_refusal_names_its_cause_and_the_way_out() {
    let hub = Hub::new(Hashes::InTree);
    let (listing, file) = ("main", "config.json");
    for (target, status, token, words) in [
        (file, 404, "", ["lists the file but does not have it", "HF_ENDPOINT"]),
        (listing, 429, "", ["limits the rate", "in 42 seconds, or set HF_TOKEN"]),
        (file, 429, "hf_mock", ["limits the rate", "in 42 seconds\n"]),
        (listing, 401, "", ["no folder or public model", "spelling"]),
        (listing, 404, "hf_mock", ["no such model", "spelling"]),
        (listing, 401, "hf_mock", ["does not accept the token", "HF_TOKEN"]),
        (file, 401, "", ["gated", "set HF_TOKEN"]),
        (file, 403, "hf_mock", ["the token has no access", "accept its terms"]),
        (listing, 407, "", ["proxy wants a login", "user:password"]),
        (listing, 503, "", ["503", "try again later"]),
        (file, 500, "", ["500", "try again later"]),
        (listing, 200, "", ["sent a web page", "login"]),
        (file, 302, "", ["redirects more than", "HF_ENDPOINT"]),
    ] {
        hub.spoil(move |request, response| {
            if request.is_for(target) {
                *response =
                    Response::new(status, "<html></html>").with("retry-after", "42").with("location", target);
            }
        });
        assert_fails(run(hub.generate("owner/name").env("HF_TOKEN", token)), &words);
    }
    assert_fails(
        run(hub.generate("owner/name").env("HF_ENDPOINT", "hub")),
        &["HF_ENDPOINT is not an address"],
    );
}

#[test]
fn silence_names_the_variable_that_limits_it() {
    std::thread::scope(|scope| {
        for (target, variable) in
            [("main", "HF_HUB_ETAG_TIMEOUT"), ("config.json", "HF_HUB_DOWNLOAD_TIMEOUT")]
        {
            scope.spawn(move || {
                let hub = Hub::new(Hashes::InTree);
                hub.spoil(move |request, response| {
                    if request.gets(target) {
                        response.body.truncate(5);
                        response.stalls = true;
                    }
                });
                assert_fails(
                    run(hub.generate("owner/name").env(variable, "1")),
                    &["sent nothing for 1s", variable],
                );
            });
        }
    });
}

/// The shell's limit on the size of a file stands in for a full disk.
#[cfg(unix)]
#[test]
fn a_full_disk_is_named_and_loses_nothing() {
    let hub = Hub::new(Hashes::InTree);
    let mut limited = hub.command("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 128; exec \"$@\"", "sh", env!("CARGO_BIN_EXE_flatmul")]);
    assert_fails(run(limited.args(hub.generate("owner/name").get_args())), &["cannot write", "make room"]);
    hub.online("owner/name").unwrap();
    assert!(matches!(hub.starts(WEIGHTS)[..], [0, start] if start > 0));
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let hub = Hub::new(Hashes::InTree);
    let outcome = run(hub.generate("owner/name").env("HF_HUB_CACHE", "model/config.json"));
    assert_fails(outcome, &["cannot write", "set HF_HUB_CACHE"]);
}
