//! The messages for a connection or a write that fails. Each names the cause and the way out.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Error, anyhow};

use super::environment::patience;

pub const CHECK_THE_ROUTE: &str = "check HF_ENDPOINT and the proxy, and whether this network wants a login";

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
