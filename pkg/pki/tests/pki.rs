#![expect(clippy::unwrap_used, reason = "tests fail by panicking")]

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use coracle_pki::*;
use time::Duration;

fn now() -> OffsetDateTime {
    OffsetDateTime::now_utc()
}

fn cluster() -> (tempfile::TempDir, ClusterSecrets, Authorities) {
    let dir = tempfile::tempdir().unwrap();
    let secrets = ClusterSecrets::adopt_or_generate(dir.path(), now()).unwrap();
    secrets.ensure_on_disk(dir.path()).unwrap();
    let authorities = secrets.authorities(dir.path()).unwrap();
    (dir, secrets, authorities)
}

/// Runs openssl with arguments that `|` separates.
fn openssl(dir: &Path, args: &str) {
    let output = Command::new("openssl").args(args.split('|')).current_dir(dir).output().expect("openssl is needed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn token(text: &str) -> ClusterToken {
    ClusterToken::parse(text).unwrap()
}

#[test]
fn only_the_tokens_password_opens_the_sealed_secrets() {
    let (_dir, secrets, authorities) = cluster();
    let sealed = seal(&secrets, &token("right")).unwrap();
    assert!(!String::from_utf8_lossy(&sealed).contains("PRIVATE"));
    assert_ne!(sealed, seal(&secrets, &token("right")).unwrap(), "the salt and nonce must be fresh");

    let long = token("right").render(authorities.get(Role::Server));
    assert!(unseal(&sealed, &token(&long)).unwrap() == secrets);
    assert!(matches!(unseal(&sealed, &token("wrong")), Err(Error::WrongToken)));
    assert!(token(&long).admits(authorities.get(Role::Server)) && !token(&long).admits(authorities.get(Role::Client)));
}

#[test]
fn bootstrap_data_in_format_1_still_opens() {
    let secrets = unseal(include_bytes!("fixtures/bootstrap-1.json"), &token("fixture")).unwrap();
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(secrets.ensure_on_disk(dir.path()).unwrap().written.len(), 13);
}

#[test]
fn newer_or_absurd_bootstrap_data_is_refused_before_any_work() {
    assert!(matches!(unseal(br#"{"format":2}"#, &token("a")), Err(Error::NewerFormat(2))));
    let costly = include_str!("fixtures/bootstrap-1.json").replace("19456", "4000000000");
    assert!(matches!(unseal(costly.as_bytes(), &token("fixture")), Err(Error::DamagedBootstrap)));
}

#[test]
fn a_malformed_token_is_refused_without_being_shown() {
    for text in ["", "K10abc", "K10abc::server:hunter2", "K10::node:hunter2", "K10::server:", "hunter2\nmore"] {
        assert!(!ClusterToken::parse(text).unwrap_err().to_string().contains("hunter2"));
    }
}

#[test]
fn cas_on_disk_are_adopted_in_the_forms_that_other_tools_write() {
    let dir = tempfile::tempdir().unwrap();
    openssl(dir.path(), "ecparam|-name|prime256v1|-genkey|-out|server-ca.key");
    openssl(dir.path(), "genrsa|-traditional|-out|client-ca.key|2048");
    for ca in ["server-ca", "client-ca"] {
        openssl(dir.path(), &format!("req|-x509|-key|{ca}.key|-subj|/O=Org/CN={ca}|-out|{ca}.crt"));
    }
    let secrets = ClusterSecrets::adopt_or_generate(dir.path(), now()).unwrap();
    assert_eq!(secrets.ensure_on_disk(dir.path()).unwrap().written.len(), 9);

    let authorities = secrets.authorities(dir.path()).unwrap();
    for (role, purpose, profile) in
        [(Role::Server, "sslserver", Profile::server("a", [])), (Role::Client, "sslclient", Profile::client("a", None))]
    {
        authorities.get(role).ensure_issued(&CredentialFiles::new(dir.path(), "leaf"), &profile, now()).unwrap();
        openssl(dir.path(), &format!("verify|-purpose|{purpose}|-CAfile|{}|leaf.crt", role.cert_file()));
    }
}

#[test]
fn half_a_ca_or_a_mismatched_one_is_refused() {
    let (dir, ..) = cluster();
    let error = || ClusterSecrets::adopt_or_generate(dir.path(), now()).err().unwrap().to_string();
    fs::copy(dir.path().join("client-ca.key"), dir.path().join("server-ca.key")).unwrap();
    assert!(error().contains("server-ca.key: it is not the key of the certificate"));
    fs::remove_file(dir.path().join("server-ca.key")).unwrap();
    assert!(error().contains("server-ca.crt: its .key file is missing"));
}

#[test]
fn a_stray_file_is_set_aside_and_a_second_pass_does_nothing() {
    let (dir, secrets, _) = cluster();
    fs::write(dir.path().join("client-ca.key"), "stray").unwrap();
    let restored = secrets.ensure_on_disk(dir.path()).unwrap();
    assert_eq!(restored.written, ["client-ca.key"]);
    assert_eq!(fs::read(&restored.set_aside[0]).unwrap(), b"stray");
    assert_eq!(secrets.ensure_on_disk(dir.path()).unwrap(), Restored::default());
}

#[test]
fn a_certificate_is_kept_until_something_about_it_is_wrong() {
    let (dir, _, authorities) = cluster();
    let at = CredentialFiles::new(dir.path(), "leaf");
    let profile = |name: &str| Profile::server("leaf", [name.to_owned(), "fd00::1".to_owned()]);
    let reissued = |role, name, days, damage: &dyn Fn()| {
        fs::remove_file(&at.cert).ok();
        let first = authorities.get(Role::Server).ensure_issued(&at, &profile("a"), now()).unwrap();
        damage();
        authorities.get(role).ensure_issued(&at, &profile(name), now() + Duration::days(days)).unwrap() != first
    };
    assert!(!reissued(Role::Server, "a", 200, &|| ()));
    assert!(reissued(Role::Server, "a", 250, &|| ()));
    assert!(reissued(Role::Server, "b", 0, &|| ()));
    assert!(reissued(Role::Kubelet, "a", 0, &|| ()));
    assert!(reissued(Role::Server, "a", 0, &|| fs::write(&at.key, "").unwrap()));
}

#[test]
fn a_lapsed_certificate_shows_who_it_was_only_if_it_is_the_clusters() {
    let (dir, _, authorities) = cluster();
    let trust = ClientTrust::new(authorities.get(Role::Client)).unwrap();
    let lapsed = |role, days| {
        let at = CredentialFiles::new(dir.path(), "leaf");
        let issued = authorities.get(role).ensure_issued(&at, &Profile::client("ann", None), now()).unwrap();
        trust.identify_lapsed(&issued.to_der().unwrap().0, now() + Duration::days(days)).map(|who| who.user)
    };
    assert_eq!(lapsed(Role::Client, 400).unwrap(), "ann");
    assert_eq!([lapsed(Role::Client, 300), lapsed(Role::FrontProxy, 400)], [None, None]);
}

#[test]
fn a_rotation_under_the_old_root_keeps_tokens_and_wrapped_secrets() {
    let (old, secrets, before) = cluster();
    let (new, wrapped) = (tempfile::tempdir().unwrap(), secrets.wrap("kept").unwrap());
    let root = old.path().join("server-ca").display().to_string();
    let signed = format!("-CA|{root}.crt|-CAkey|{root}.key|-addext|basicConstraints=CA:TRUE");
    openssl(new.path(), &format!("req|-newkey|rsa:2048|-nodes|-keyout|server-ca.key|-subj|/CN=next|{signed}|-out|c"));
    let chain = fs::read_to_string(new.path().join("c")).unwrap() + before.get(Role::Server).pem();
    fs::write(new.path().join("server-ca.crt"), chain).unwrap();
    openssl(new.path(), "genrsa|-out|service.key|2048");

    let rotation = secrets.rotated(Some(new.path()), now()).unwrap();
    assert_eq!(
        (rotation.changed.join(" "), rotation.uprooted),
        ("server-ca.crt server-ca.key service.key".into(), vec![])
    );
    let after = rotation.secrets.authorities(new.path()).unwrap();
    assert!(token(&token("a").render(before.get(Role::Server))).admits(after.get(Role::Server)));
    rotation.secrets.ensure_on_disk(old.path()).unwrap();
    assert_eq!(fs::read_to_string(old.path().join("service.pub")).unwrap().matches("BEGIN").count(), 2);

    let fresh = rotation.secrets.rotated(None, now()).unwrap();
    assert_eq!((fresh.uprooted, fresh.secrets.open_wrapped(&wrapped).unwrap()), (Role::ALL.into(), "kept".into()));
}

#[test]
fn a_certificate_issued_in_1970_survives_the_clock_being_set() {
    let (_dir, _, authorities) = cluster();
    let issued = authorities.get(Role::Client).issue(&Profile::client("a", None), OffsetDateTime::UNIX_EPOCH).unwrap();
    let trust = ClientTrust::new(authorities.get(Role::Client)).unwrap();
    for years in [0, 57] {
        let clock = OffsetDateTime::UNIX_EPOCH + Duration::days(years * 365);
        assert!(matches!(trust.identify(&issued.to_der().unwrap().0, clock), Caller::Certified(_)));
    }
}

#[test]
fn only_a_current_client_certificate_from_the_client_ca_gives_an_identity() {
    let (_dir, _, authorities) = cluster();
    let trust = ClientTrust::new(authorities.get(Role::Client)).unwrap();
    let caller = |role, profile: Profile, days| {
        let (chain, _) = authorities.get(role).issue(&profile, now()).unwrap().to_der().unwrap();
        trust.identify(&chain, now() + Duration::days(days))
    };
    let ann = || Profile::client("ann", Some("ops"));
    assert!(
        matches!(caller(Role::Client, ann(), 0), Caller::Certified(who) if who.user == "ann" && who.groups == ["ops"])
    );
    assert_eq!(caller(Role::Client, ann(), 12_000), Caller::Uncertified);
    assert_eq!(caller(Role::FrontProxy, ann(), 0), Caller::Uncertified);
    assert_eq!(caller(Role::Client, Profile::server("ann", []), 0), Caller::Uncertified);
    for group in [" system:masters", "system:masters\t", "a\r\nb"] {
        assert_eq!(caller(Role::Client, Profile::client("ann", Some(group)), 0), Caller::Unrepresentable);
    }
}

#[test]
fn a_certificate_from_openssl_keeps_every_group_and_its_uid() {
    let (dir, _, authorities) = cluster();
    let trust = ClientTrust::new(authorities.get(Role::Client)).unwrap();
    let names = "oid_section=oids\n[oids]\nkubeUid=1.3.6.1.4.1.57683.2\n[req]\ndistinguished_name=dn\n[dn]\n";
    fs::write(dir.path().join("cnf"), names).unwrap();
    openssl(dir.path(), "req|-config|cnf|-newkey|rsa:2048|-nodes|-keyout|k|-out|csr|-subj|/O=a/O=b/CN=bo/kubeUid=u1");
    let caller = |ca: &str| {
        openssl(
            dir.path(),
            &format!("x509|-req|-in|csr|-CA|{ca}.crt|-CAkey|{ca}.key|-set_serial|1|-outform|DER|-out|c"),
        );
        trust.identify(&[fs::read(dir.path().join("c")).unwrap().into()], now())
    };
    let Caller::Certified(who) = caller("client-ca") else { panic!("not certified") };
    assert_eq!((&*who.user, who.uid.as_deref(), who.groups.join(" ")), ("bo", Some("u1"), "a b".into()));

    // The same issuer name, with another key.
    openssl(dir.path(), "x509|-in|client-ca.crt|-signkey|server-ca.key|-out|fake.crt");
    fs::copy(dir.path().join("server-ca.key"), dir.path().join("fake.key")).unwrap();
    assert_eq!(caller("fake"), Caller::Uncertified);
}

/// Whether a handshake succeeds for a client that shows the certificate of `shown` and signs with the key of `held`.
fn handshake(
    version: &'static rustls::SupportedProtocolVersion,
    cas: &Authorities,
    shown: &Credential,
    held: &Credential,
) -> bool {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let (chain, key) = cas.get(Role::Server).issue(&Profile::server("a", []), now()).unwrap().to_der().unwrap();
    let server =
        rustls::ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[version]).unwrap();
    let server = server.with_client_cert_verifier(Arc::new(ClientTrust::new(cas.get(Role::Client)).unwrap()));
    let mut server = rustls::ServerConnection::new(server.with_single_cert(chain, key).unwrap().into()).unwrap();

    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(cas.get(Role::Server).certificates().to_vec());
    let key = provider.key_provider.load_private_key(held.to_der().unwrap().1).unwrap();
    let resolver =
        rustls::sign::SingleCertAndKey::from(rustls::sign::CertifiedKey::new(shown.to_der().unwrap().0, key));
    let client = rustls::ClientConfig::builder_with_provider(provider).with_protocol_versions(&[version]).unwrap();
    let client = client.with_root_certificates(roots).with_client_cert_resolver(Arc::new(resolver));
    let mut client = rustls::ClientConnection::new(client.into(), "localhost".try_into().unwrap()).unwrap();

    let (mut near, mut far) = std::os::unix::net::UnixStream::pair().unwrap();
    std::thread::spawn(move || client.complete_io(&mut near).and_then(|_| client.complete_io(&mut near)));
    server.complete_io(&mut far).is_ok() && server.peer_certificates().is_some()
}

#[test]
fn a_certificate_is_worth_nothing_without_its_key() {
    let (_dir, _, cas) = cluster();
    let [admin, other] =
        ["admin", "other"].map(|user| cas.get(Role::Client).issue(&Profile::client(user, None), now()).unwrap());
    for version in rustls::ALL_VERSIONS {
        assert!(handshake(version, &cas, &admin, &admin), "{version:?}");
        assert!(!handshake(version, &cas, &admin, &other), "{version:?}");
    }
}
