//! The proxy for an address, by the rules of curl.
//!
//! ureq's own reading of the variables takes one proxy for every scheme, and lets `NO_PROXY` cover neither a domain's
//! hosts nor a subnet. A mirror inside a company's network would then be sought outside it.

use std::net::Ipv4Addr;

use anyhow::{Result, anyhow};
use ureq::Proxy;
use ureq::http::Uri;

use super::environment::variable;

pub fn proxy_for(address: &Uri) -> Result<Option<Proxy>> {
    let read = |name: &str| variable(name).or_else(|| variable(&name.to_lowercase()));
    let host = address.host().unwrap_or_default();
    if read("NO_PROXY").is_some_and(|list| list.split(',').any(|entry| covers(entry.trim(), host))) {
        return Ok(None);
    }
    let own = if address.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let proxy = [own, "ALL_PROXY"].into_iter().find_map(|name| {
        let invalid = |_| anyhow!("{name} is not the address of a proxy, such as http://host:3128");
        Some(Proxy::new(&read(name)?).map_err(invalid))
    });
    proxy.transpose()
}

fn covers(entry: &str, host: &str) -> bool {
    let in_subnet = || {
        let (network, bits) = entry.split_once('/')?;
        let number = |address: &str| address.parse().ok().map(Ipv4Addr::to_bits);
        Some((number(network)? ^ number(host)?).leading_zeros() >= bits.parse().ok()?)
    };
    let dotted = |name: &str| format!(".{}", name.trim_matches(['*', '.', '[', ']']).to_lowercase());
    entry == "*" || in_subnet().unwrap_or_else(|| dotted(host).ends_with(&dotted(entry)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_exception_covers_a_domain_or_a_subnet() {
        let covered = |host| {
            let entries = ["*", "", "corp.test", ".corp.test", "orp.test", "10.1.0.0/16", "10.1.2.3", "::1"];
            Vec::from_iter(entries.into_iter().filter(|entry| super::covers(entry, host)))
        };
        assert_eq!(covered("hub.Corp.test"), ["*", "corp.test", ".corp.test"]);
        assert_eq!(covered("10.1.2.3"), ["*", "10.1.0.0/16", "10.1.2.3"]);
        assert_eq!(covered("10.0.2.3"), ["*"]);
        assert_eq!(covered("[::1]"), ["*", "::1"]);
    }
}
