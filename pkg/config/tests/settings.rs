#![expect(clippy::unwrap_used, reason = "tests fail by panicking")]

use std::fs;

use coracle_config::{Environment, Given, ServerSettings, User, server_flags};

/// Loads settings from files in a fresh folder, `NAME=value` variables and flags. `DIR` stands for the folder.
fn load(files: &[(&str, &[u8])], words: &[&str]) -> Result<ServerSettings, String> {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path().to_str().unwrap();
    fs::create_dir(dir.path().join("config.yaml.d")).unwrap();
    fs::write(dir.path().join("config.yaml"), "").unwrap();
    for (name, contents) in files {
        fs::write(dir.path().join(name), contents).unwrap();
    }
    let is_variable = |word: &str| Environment::PREFIXES.iter().any(|prefix| word.starts_with(prefix));
    let variables = words.iter().filter(|word| is_variable(word)).map(|word| word.split_once('=').unwrap());
    let environment = Environment {
        variables: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        user: User::Root,
        hostname: "Box".into(),
    };
    let flags = ["server", "--config", "DIR/config.yaml"].iter().chain(words).filter(|word| !is_variable(word));
    let flags = flags.map(|word| word.replace("DIR/", &format!("{root}/")));
    let matches = clap::Command::new("server").args(server_flags()).try_get_matches_from(flags).unwrap();
    ServerSettings::load(&Given::from_matches(&matches), &environment).map_err(|e| e.to_string().replace(root, "DIR"))
}

fn from_file(text: &str) -> Result<ServerSettings, String> {
    load(&[("config.yaml", text.as_bytes())], &[])
}

#[test]
fn the_defaults_are_those_that_k3s_users_expect() {
    let settings = load(&[], &[]).unwrap();
    assert_eq!(format!("{:?}", settings.network.ranges().collect::<Vec<_>>()), "[10.42.0.0/16, 10.43.0.0/16]");
    assert_eq!(
        format!("{:?} {:?}", settings.network.api_addresses(), settings.network.dns),
        "[10.43.0.1] [10.43.0.10]"
    );
    assert_eq!((settings.control_plane.port, settings.kubeconfig.mode), (6443, 0o600));
    assert_eq!(settings.node.unwrap().name.as_str(), "box");
}

#[test]
fn a_flag_beats_the_file_which_beats_our_variable_which_beats_that_of_k3s() {
    let name = |files, words| load(files, words).unwrap().node.unwrap().name.to_string();
    let file: &[(&str, &[u8])] = &[("config.yaml", b"node-name: file")];
    let all = ["K3S_NODE_NAME=k3s", "CORACLE_NODE_NAME=ours", "--node-name=flag"];
    assert_eq!(
        [name(file, &all), name(file, &all[..2]), name(&[], &all[..2]), name(&[], &all[..1])],
        ["flag", "file", "ours", "k3s"]
    );
}

#[test]
fn drop_ins_replace_or_append_in_name_order_and_flags_append() {
    let names = |files, words| load(files, words).unwrap().control_plane.tls_names.join(" ");
    let files: &[(&str, &[u8])] = &[
        ("config.yaml", b"tls-san: a"),
        ("config.yaml.d/2.YML", b"tls-san+: [c]"),
        ("config.yaml.d/1.yaml", b"tls-san+: b"),
        ("config.yaml.d/1.yaml.bak", b"tls-san: no"),
        ("config.yaml.d/.#1.yaml", b"{{"),
        ("config.yaml.d/3.yaml", b"tls-san: d,e"),
    ];
    assert_eq!(names(&files[..5], &[]), "a b c");
    assert_eq!(names(files, &["--tls-san", "f"]), "d e f");
}

#[test]
fn a_flag_can_turn_off_what_the_file_turned_on() {
    assert!(load(&[("config.yaml", b"disable-agent: yes")], &["--disable-agent=false"]).unwrap().node.is_some());
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let plain = "# Caf\u{e9}\nnode-label:\n  - a=b\n  - c=d\nwrite-kubeconfig-mode: 644\ndebug: true\n";
    let utf16 = |order: fn(u16) -> [u8; 2]| format!("\u{feff}{plain}").encode_utf16().flat_map(order).collect();
    let variants: [Vec<u8>; 10] = [
        plain.replace('\n', "\r\n").into(),
        plain.replace('\n', "\r").into(),
        plain.replace('\n', " \t\n").into(),
        format!("\u{feff}{plain}").into(),
        format!("---\n{plain}---\n").into(),
        plain.trim_end().into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        plain.chars().map(|c| u8::try_from(c).unwrap()).collect(),
        br#"{"node-label": ["a=b", "c=d"], "write-kubeconfig-mode": "0644", "debug": "True"}"#.into(),
    ];
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(load(&[("config.yaml", variant)], &[]), Ok(from_file(plain).unwrap()), "variant {index}");
    }
}

#[test]
fn values_stay_as_they_were_typed() {
    for mode in ["644", "0644", "\"0644\"", "0o644"] {
        assert_eq!(from_file(&format!("write-kubeconfig-mode: {mode}")).unwrap().kubeconfig.mode, 0o644);
    }
    for token in ["007", "1e3", "no", "0x1F", "1_000"] {
        assert_eq!(from_file(&format!("token: {token}")).unwrap().token.unwrap().expose(), token);
    }
}

#[test]
fn an_alias_repeats_a_list() {
    let settings = from_file("kube-apiserver-arg: &both [v=3]\nkubelet-arg: *both").unwrap();
    assert_eq!(settings.node.unwrap().kubelet.get("v"), Some("3"));
}

#[test]
fn a_token_file_is_trimmed_and_the_stronger_source_wins() {
    let token = |words| load(&[("t", b"\xef\xbb\xbffiled\r\n")], words).unwrap().token.unwrap().expose().to_owned();
    assert_eq!(token(&["K3S_TOKEN=variable", "--token-file=DIR/t"]), "filed");
    assert_eq!(token(&["CORACLE_TOKEN_FILE=/nowhere", "--token=flag"]), "flag");
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_a_remedy() {
    for (text, expected) in [
        ("debug: true\ntls-sna: a", "line 2: unknown setting `tls-sna`; did you mean `tls-san`?"),
        ("Node_Name: a", "line 1: unknown setting `Node_Name`; did you mean `node-name`?"),
        ("tls-san: a\ntls-san: b", "line 2: `tls-san` is already set at DIR/config.yaml, line 1"),
        ("node-name: [a, b]", "line 1: `node-name` takes one value"),
        ("kubelet-arg:\n  - max-pods: 3", "line 2: `kubelet-arg` takes a value or a list"),
        ("debug: true\n---\nv: 2", "line 3: a second YAML document"),
        ("tls-san: [a", "this is not valid YAML"),
        ("debug: true\nv:\u{a0}2", "line 2: this line holds a no-break space"),
        ("debug: maybe", "line 1: `maybe` is not a valid debug: write true or false"),
        ("write-kubeconfig-mode: 420", "write an octal mode"),
        ("cluster-cidr: 10.0.0.0/8", "line 1: the pod range 10.0.0.0/8 overlaps the Service range 10.43.0.0/16"),
        ("cluster-cidr: 10.42.0.0/16,fd00::/56", "the same address families"),
        ("cluster-dns: 10.96.0.10", "choose a free address in service-cidr"),
        ("cluster-dns: 10.43.0.1", "choose a free address in service-cidr"),
        ("node-ip: 10.42.0.5", "it lies in the cluster's own range 10.42.0.0/16"),
        ("node-taint: a=b", "end it with :NoSchedule"),
        ("tls-san: https://a:6443", "with no scheme or port"),
        ("disable: treafik", "choose from coredns"),
        ("write-kubeconfig: /dev/null", "name a plain file"),
        ("disable-agent: true\nnode-label: a=b", "line 2: `node-label` has no effect with `disable-agent`"),
        ("kube-proxy-arg: config=/a", "Coracle must set this flag itself"),
        ("docker: true", "line 1: `docker` is not supported"),
        ("kube-apiserver-arg: requestheader_username_headers+=X-Who", "Coracle must set this flag itself"),
    ] {
        let error = from_file(text).unwrap_err();
        assert!(error.starts_with("DIR/config.yaml") && error.contains(expected), "{text:?} gave {error:?}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_from_every_source() {
    assert!(load(&[], &["--rootless"]).unwrap_err().starts_with("--rootless: `rootless` is not supported"));
    assert!(load(&[], &["K3S_VPN_AUTH=x"]).unwrap_err().starts_with("the variable K3S_VPN_AUTH: `vpn-auth` is not"));
    assert!(from_file("docker: false").is_ok());
    assert!(load(&[], &["--config=DIR/none.yaml"]).unwrap_err().contains("there is no file DIR/none.yaml"));
}

#[test]
fn the_token_reaches_no_error_and_no_debug_output() {
    for text in [
        "token hunter2",
        "token:hunter2",
        "token=hunter2: a",
        "token: \"hunter2",
        "token: [hunter2, b]",
        "token: hunter2",
    ] {
        assert!(!format!("{:?}", from_file(text)).contains("hunter2"), "{text}");
    }
}
