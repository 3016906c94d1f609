//! Names and labels, as Kubernetes accepts them.

use std::fmt;
use std::net::IpAddr;

fn is_word(text: &str, inner: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || inner.contains(c))
}

/// A DNS name, in lower case and without a final dot.
pub(crate) fn domain(text: &str) -> Result<String, &'static str> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    if name.len() <= 253 && name.split('.').all(|label| is_word(label, "-")) {
        return Ok(name);
    }
    Err("use letters, digits, `-` and `.`, with a letter or digit at both ends of each part")
}

/// A name or an address for a certificate.
pub fn certificate_name(text: &str) -> Result<String, &'static str> {
    if let Ok(address) = text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
        return Ok(address.to_string());
    }
    let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
    let name = domain(name).map_err(|_| "write a host name or an IP address, with no scheme or port")?;
    Ok(format!("{wildcard}{name}"))
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeName(String);

impl NodeName {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        // The name is also the value of the label kubernetes.io/hostname.
        if text.len() > 63 { Err("use at most 63 characters") } else { domain(text).map(Self) }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Those of a label.
pub fn key_and_value(text: &str) -> Result<(&str, &str), &'static str> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    let (prefix, name) = key.split_once('/').unwrap_or(("a", key));
    let valid = domain(prefix).is_ok_and(|lower| lower == prefix)
        && is_word(name, "-_.")
        && (value.is_empty() || is_word(value, "-_."));
    if valid { Ok((key, value)) } else { Err("write KEY=VALUE, each of up to 63 letters, digits, `-`, `_` and `.`") }
}

pub(crate) fn label(text: &str) -> Result<String, &'static str> {
    let (key, value) = key_and_value(text)?;
    if key.starts_with("node-role.kubernetes.io/") {
        return Err("Kubernetes lets no node give itself a role; use `kubectl label node` instead");
    }
    Ok(format!("{key}={value}"))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl Taint {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let known = |(_, effect): &(&str, &str)| ["NoSchedule", "PreferNoSchedule", "NoExecute"].contains(effect);
        let (pair, effect) =
            text.rsplit_once(':').filter(known).ok_or("end it with :NoSchedule, :PreferNoSchedule or :NoExecute")?;
        let (key, value) = key_and_value(pair)?;
        Ok(Self { key: key.into(), value: value.into(), effect: effect.into() })
    }
}
