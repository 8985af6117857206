//! HTTP requests to the hub.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment::{patience, token, variable};
use super::failure;
use super::proxy::proxy_for;
use super::verify::{Expected, Hash};

const MOST_REDIRECTS: usize = 10;
const MOST_LISTING_BYTES: u64 = 64 << 20;
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

/// The variables that say how long the hub may stay silent.
const QUESTION_TIMEOUT: &str = "HF_HUB_ETAG_TIMEOUT";
const DOWNLOAD_TIMEOUT: &str = "HF_HUB_DOWNLOAD_TIMEOUT";

pub struct Client {
    endpoint: String,
    authorization: Option<HeaderValue>,
    /// An agent keeps its connections open. There is one for each origin and timeout.
    agents: RefCell<HashMap<(String, Duration), Agent>>,
}

/// The response at the end of the redirects.
pub struct Reply {
    response: Response<Body>,
    timeout: &'static str,
    /// Who answered. It stands for the address in messages, since that may hold a password or a signature.
    pub host: String,
    /// Whether that is the hub itself, and not a store to which it redirected.
    pub is_from_hub: bool,
    pub had_token: bool,
    /// What the headers say of the file that was asked for.
    pub expected: Expected,
}

impl Client {
    pub fn new() -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let endpoint = endpoint.trim().trim_end_matches('/').to_owned();
        parse(&endpoint).context("HF_ENDPOINT is not an address like https://host")?;
        let authorization = token().map(|token| HeaderValue::try_from(format!("Bearer {token}"))).transpose();
        let authorization =
            authorization.ok().context("the token has a control character; correct HF_TOKEN")?;
        Ok(Self { endpoint, authorization, agents: RefCell::default() })
    }

    /// Calls the hub's API.
    pub fn ask(&self, path: &str) -> Result<Reply> {
        self.send(Method::GET, path, 0, QUESTION_TIMEOUT)
    }

    /// Asks for a file's headers alone.
    pub fn describe(&self, file: &str) -> Result<Reply> {
        self.send(Method::HEAD, &utf8_percent_encode(file, ESCAPED_IN_PATHS).to_string(), 0, QUESTION_TIMEOUT)
    }

    /// Asks for a file from its byte `start` on.
    pub fn download(&self, file: &str, start: u64) -> Result<Reply> {
        self.send(
            Method::GET,
            &utf8_percent_encode(file, ESCAPED_IN_PATHS).to_string(),
            start,
            DOWNLOAD_TIMEOUT,
        )
    }

    /// Redirects are followed here, since their headers hold the file's hash and the token must stay with the hub.
    fn send(&self, method: Method, path: &str, start: u64, timeout: &'static str) -> Result<Reply> {
        let mut address = parse(&format!("{}/{path}", self.endpoint)).context("the address is too long")?;
        let hub = origin(&address);
        let mut expected = Expected::default();
        for _ in 0..=MOST_REDIRECTS {
            let (host, is_from_hub) = (host(&address), origin(&address) == hub);
            let mut request = Request::builder().method(&method).uri(&address);
            let authorization = self.authorization.as_ref().filter(|_| is_from_hub);
            if let Some(value) = authorization {
                request = request.header(header::AUTHORIZATION, value);
            }
            if start > 0 {
                request = request.header(header::RANGE, format!("bytes={start}-"));
            }
            let response = self.agent(&address, patience(timeout))?.run(request.body(())?);
            let response = response.map_err(|error| failure::of_connection(error, &host, timeout))?;
            let had_token = authorization.is_some();
            let mut reply =
                Reply { response, timeout, host, is_from_hub, had_token, expected: expected.clone() };
            reply.expected = expected.or(reply.claims());

            // As in huggingface_hub, a HEAD request ends where the hub has described the file.
            let is_described = method == Method::HEAD && reply.expected.hash.is_some();
            let is_redirect = reply.status().is_redirection() && !is_described;
            let Some(location) = reply.header("location").filter(|_| is_redirect) else { return Ok(reply) };
            address = follow(&address, location).with_context(|| {
                format!("{} redirects to no address; {}", reply.host, failure::CHECK_THE_ROUTE)
            })?;
            expected = reply.expected;
        }
        bail!("the hub redirects more than {MOST_REDIRECTS} times; {}", failure::CHECK_THE_ROUTE)
    }

    fn agent(&self, address: &Uri, wait: Duration) -> Result<Agent> {
        let key = (origin(address), wait);
        if let Some(agent) = self.agents.borrow().get(&key) {
            return Ok(agent.clone());
        }
        let proxy = proxy_for(address)?;
        let mut config = Agent::config_builder()
            .user_agent(concat!("flatmul/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(wait))
            .timeout_connect(Some(wait))
            .timeout_per_read(Some(wait))
            .timeout_per_write(Some(wait));
        if address.scheme_str() == Some("https") || proxy.is_some() {
            config = config.tls_config(system_tls());
        }
        let agent = config.proxy(proxy).build().new_agent();
        self.agents.borrow_mut().insert(key, agent.clone());
        Ok(agent)
    }
}

/// TLS that trusts the system's certificates, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`.
fn system_tls() -> TlsConfig {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = Vec::from_iter(roots.iter().map(|root| Certificate::from_der(root).to_owned()));
    // rustls marks this provider for its lack of post-quantum key exchange. The one that has it is a large C library.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .build()
}

impl Reply {
    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    /// Whether the same request may well succeed later.
    pub fn is_temporary_failure(&self) -> bool {
        matches!(self.status().as_u16(), 408 | 429 | 500 | 502..)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub fn number(&self, header: &str) -> Option<u64> {
        self.header(header)?.parse().ok()
    }

    pub fn is_web_page(&self) -> bool {
        self.status() == StatusCode::OK
            && self.header("content-type").is_some_and(|kind| kind.starts_with("text/html"))
    }

    fn claims(&self) -> Expected {
        if self.is_web_page() {
            return Expected::default();
        }
        let hash = |header| Hash::parse(self.header(header)?.trim_start_matches("W/").trim_matches('"'));
        // The ETag of a redirect describes the redirect. That of a store can look like a SHA-256 and be none, as Xet's does.
        let is_the_file = self.status().is_success() && self.is_from_hub;
        let length =
            self.number("content-length").filter(|&length| self.status() == StatusCode::OK && length > 0);
        Expected {
            size: self.number("x-linked-size").or(length),
            hash: hash("x-linked-etag").or(hash("etag").filter(|_| is_the_file)),
            is_listed: false,
        }
    }

    /// Passes the body to `take`, piece by piece, up to `limit` bytes.
    pub fn read(self, limit: u64, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut body = self.response.into_body().into_reader().take(limit);
        let mut buffer = vec![0; 1 << 17];
        loop {
            match body.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => take(&buffer[..count])?,
                Err(error) => return Err(failure::of_connection(error.into(), &self.host, self.timeout)),
            }
        }
    }

    pub fn into_bytes(self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(MOST_LISTING_BYTES, |piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(bytes)
    }
}

fn parse(address: &str) -> Option<Uri> {
    address.parse::<Uri>().ok().filter(|address| matches!(address.scheme_str(), Some("http" | "https")))
}

fn host(address: &Uri) -> String {
    let name = address.host().unwrap_or_default().to_lowercase();
    let usual_port = if address.scheme_str() == Some("https") { 443 } else { 80 };
    match address.port_u16() {
        Some(port) if port != usual_port => format!("{name}:{port}"),
        _ => name,
    }
}

fn origin(address: &Uri) -> String {
    format!("{}://{}", address.scheme_str().unwrap_or_default(), host(address))
}

/// The address that a `Location` header means, in the response from `base`.
fn follow(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let location = location.replace(' ', "%20");
    if location.starts_with("//") {
        parse(&format!("{scheme}:{location}"))
    } else if location.starts_with('/') {
        parse(&format!("{scheme}://{authority}{location}"))
    } else if location.split(['/', '?']).next()?.contains(':') {
        parse(&location)
    } else {
        parse(&format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_location_may_be_relative() {
        let base = super::parse("https://hub.test/a/b?c").unwrap();
        let follow = |location| super::follow(&base, location).map(|address| address.to_string());
        assert_eq!(follow("http://store.test/d?e").unwrap(), "http://store.test/d?e");
        assert_eq!(follow("//store.test/d").unwrap(), "https://store.test/d");
        assert_eq!(follow("/d e").unwrap(), "https://hub.test/d%20e");
        assert_eq!(follow("d?from=http://e").unwrap(), "https://hub.test/a/d?from=http://e");
        assert_eq!(follow("ftp://store.test/d"), None);
    }
}
