//! Decides which headers cross the listener.

use std::net::IpAddr;

use coracle_pki::Identity;
use coracle_tunnel::hop;
use http::header::InvalidHeaderValue;
use http::{HeaderMap, HeaderValue};

// Aggregated APIs learn these names from kube-apiserver, which insists on this spelling of the UID's.
pub const USER_HEADER: &str = "X-Remote-User";
pub const UID_HEADER: &str = "X-Remote-Uid";
pub const GROUP_HEADER: &str = "X-Remote-Group";
pub const EXTRA_PREFIX: &str = "X-Remote-Extra-";
const CREDENTIAL_ID_HEADER: &str = "X-Remote-Extra-authentication.kubernetes.io%2Fcredential-id";
const IDENTITY_PREFIX: &str = "x-remote-";

/// Turns a caller's headers into those for kube-apiserver.
///
/// Everything is stripped before anything is added. Otherwise a caller could name one of our headers in `Connection`.
pub fn rewrite(headers: &mut HeaderMap, peer: IpAddr, identity: Option<&Identity>) -> Result<(), InvalidHeaderValue> {
    let upgrade = hop::upgrade(headers);
    hop::strip(headers);
    let claimed: Vec<_> = headers.keys().filter(|name| name.as_str().starts_with(IDENTITY_PREFIX)).cloned().collect();
    for name in claimed {
        headers.remove(name);
    }
    headers.remove("x-real-ip");
    headers.remove("forwarded");

    headers.insert("x-forwarded-for", peer.to_string().try_into()?);
    if let Some(protocol) = upgrade {
        hop::ask_for_upgrade(headers, protocol);
    }
    if let Some(Identity { user, uid, groups, credential_id, .. }) = identity {
        let fields = [(USER_HEADER, user), (CREDENTIAL_ID_HEADER, credential_id)].into_iter();
        let fields = fields.chain(uid.iter().map(|uid| (UID_HEADER, uid)));
        for (name, value) in fields.chain(groups.iter().map(|group| (GROUP_HEADER, group))) {
            headers.append(name, HeaderValue::from_bytes(value.as_bytes())?);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use coracle_pki::OffsetDateTime;
    use http::HeaderName;

    use super::*;

    fn check(sent: &[&str], identity: Option<&Identity>) -> Vec<String> {
        let parse = |(name, value): (&str, &str)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        let mut headers: HeaderMap = sent.iter().map(|line| parse(line.split_once(": ").unwrap())).collect();
        rewrite(&mut headers, [198, 51, 100, 7].into(), identity).unwrap();
        let line = |(name, value): (&HeaderName, &HeaderValue)| {
            format!("{name}: {}", String::from_utf8_lossy(value.as_bytes()))
        };
        let mut lines: Vec<String> = headers.iter().map(line).collect();
        lines.sort();
        lines
    }

    const FORGED: [&str; 7] = [
        "X-Remote-User: root",
        "x-remote-GROUP: system:masters",
        "X-Remote-Uid: 0",
        "X-Remote-Extra-Scopes: all",
        "X-Forwarded-For: 10.0.0.1",
        "X-Real-IP: 10.0.0.1",
        "Connection: X-Remote-User, X-Remote-Group, X-Forwarded-For",
    ];

    #[test]
    fn a_caller_without_a_certificate_keeps_only_its_token() {
        let sent = [&FORGED[..], &["Authorization: Bearer t"]].concat();
        assert_eq!(check(&sent, None), ["authorization: Bearer t", "x-forwarded-for: 198.51.100.7"]);
    }

    #[test]
    fn a_certified_caller_is_exactly_who_its_certificate_says() {
        let identity = Identity {
            user: "zo\u{eb}".into(),
            uid: Some("7".into()),
            groups: vec!["a".into(), "b".into()],
            credential_id: "X509SHA256=ab".into(),
            expires: OffsetDateTime::UNIX_EPOCH,
        };
        let expected = [
            "x-forwarded-for: 198.51.100.7",
            "x-remote-extra-authentication.kubernetes.io%2fcredential-id: X509SHA256=ab",
            "x-remote-group: a",
            "x-remote-group: b",
            "x-remote-uid: 7",
            "x-remote-user: zo\u{eb}",
        ];
        assert_eq!(check(&FORGED, Some(&identity)), expected);
    }

    #[test]
    fn an_upgrade_is_passed_on_only_when_it_was_asked_for() {
        let upgrade = ["Upgrade: SPDY/3.1", "Connection: keep-alive, Upgrade"];
        assert_eq!(check(&upgrade, None)[..2], ["connection: Upgrade", "upgrade: SPDY/3.1"]);
        assert_eq!(check(&upgrade[..1], None).len(), 1);
    }

    #[test]
    fn a_length_beside_a_transfer_coding_is_dropped() {
        assert_eq!(check(&["Transfer-Encoding: chunked", "Content-Length: 3"], None).len(), 1);
    }
}
