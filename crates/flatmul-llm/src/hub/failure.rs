//! The messages for a download that fails. Each names the cause and the way out.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Error, anyhow};

use super::client::Reply;
use super::environment::patience;

pub const CHECK_THE_ROUTE: &str = "check HF_ENDPOINT and the proxy, and whether this network wants a login";

/// For a refused request about the model `id`.
pub fn of_listing(reply: &Reply, id: &str) -> Error {
    match (reply.status().as_u16(), reply.had_token) {
        // To a caller without a token, the hub answers alike for private models and absent ones.
        (401 | 404, false) if reply.is_from_hub => anyhow!(
            "there is no folder or public model named {id}; check the spelling, or set HF_TOKEN if it is private"
        ),
        (404, true) => anyhow!(
            "there is no folder named {id}, and no such model that the token may see; check the spelling and HF_TOKEN"
        ),
        _ => of_status(reply),
    }
}

/// For a refused request about a file that the listing names.
pub fn of_file(reply: &Reply) -> Error {
    match reply.status().as_u16() {
        404 | 410 => anyhow!(
            "the hub lists the file but does not have it ({}); try again later, or set HF_ENDPOINT to another hub",
            status(reply)
        ),
        _ => of_status(reply),
    }
}

fn of_status(reply: &Reply) -> Error {
    let (host, status) = (&reply.host, status(reply));
    match reply.status().as_u16() {
        401 | 403 if !reply.is_from_hub => anyhow!(
            "{host}, to which the hub redirects, refuses access ({status}); try again, and check that no firewall blocks it"
        ),
        401 | 403 if !reply.had_token => anyhow!(
            "access is refused ({status}); if the model is gated, accept its terms on the hub and set HF_TOKEN"
        ),
        401 => anyhow!("the hub does not accept the token ({status}); set HF_TOKEN to a valid one"),
        403 => anyhow!(
            "the token has no access ({status}); if the model is gated, accept its terms on the hub, and check that \
             HF_TOKEN may read it"
        ),
        407 => {
            anyhow!("the proxy wants a login ({status}); give its address as http://user:password@host:port")
        }
        429 => {
            // The hub's own header reads `"api";r=0;t=55`, where `t` is the time until the limit is reset.
            let reset = || {
                reply
                    .header("ratelimit")?
                    .split(';')
                    .find_map(|item| item.trim().strip_prefix("t=")?.parse().ok())
            };
            let seconds = reply.number("retry-after").or_else(reset);
            let wait = seconds.map_or("a few minutes".to_owned(), |seconds| format!("{seconds} seconds"));
            let token = if reply.had_token { "" } else { ", or set HF_TOKEN for a higher limit" };
            anyhow!("{host} limits the rate of requests ({status}); try again in {wait}{token}")
        }
        408 | 500.. => anyhow!("{host} has a fault of its own ({status}); try again later"),
        _ => anyhow!("{host} gives an unexpected answer ({status}); {CHECK_THE_ROUTE}"),
    }
}

/// The status, with the hub's own explanation.
fn status(reply: &Reply) -> String {
    match reply.header("x-error-message") {
        Some(message) => format!("{}: {message}", reply.status()),
        None => reply.status().to_string(),
    }
}

/// For a request that got no whole answer. `timeout` is the variable that limited the wait.
///
/// The cause becomes text, so that no caller takes a broken connection for a closed pipe on standard output.
pub fn of_connection(error: ureq::Error, host: &str, timeout: &str) -> Error {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};

    let (kind, cause) = match &error {
        ureq::Error::Timeout(_) => {
            let wait = patience(timeout);
            return anyhow!(
                "{host} sent nothing for {wait:?}; check the network and try again, or raise {timeout}"
            );
        }
        ureq::Error::Io(error) => (error.kind(), error.to_string()),
        other => (ErrorKind::Other, other.to_string()),
    };
    if matches!(kind, BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof) {
        broken_off(host)
    } else if cause.contains("certificate") {
        anyhow!(
            "{host} is not trusted ({cause}); if a proxy or a mirror has its own authority, name that in SSL_CERT_FILE"
        )
    } else {
        anyhow!("{host} cannot be reached ({cause}); check the network, HF_ENDPOINT and the proxy")
    }
}

pub fn broken_off(host: &str) -> Error {
    anyhow!("the connection to {host} broke off; run the command again to go on from there")
}

/// For a file of the cache that cannot be written.
pub fn of_writing(error: io::Error, path: &Path) -> Error {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "make room and run the command again, or set HF_HUB_CACHE to a folder on another disk"
        }
        _ => "set HF_HUB_CACHE to a folder that you can write to",
    };
    anyhow!("cannot write {}: {error}; {remedy}", path.display())
}
