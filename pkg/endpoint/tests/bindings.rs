//! Keeps `src/generated` equal to what the definitions in the pinned `etcd-client` produce.
//!
//! To accept a difference, run this test with `UPDATE_BINDINGS=1`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tonic_prost_build::{Config, FileDescriptorSet};

/// The calls that are served, as prefixes of `Service.Method`. The router answers the rest with `Unimplemented`.
const SERVED: [&str; 8] = [
    "KV.",
    "Watch.",
    "Lease.",
    "Maintenance.Status",
    "Maintenance.Alarm",
    "Maintenance.Defragment",
    "Maintenance.HashKV",
    "Cluster.MemberList",
];
const PACKAGES: [&str; 2] = ["etcdserverpb", "mvccpb"];

fn definitions() -> PathBuf {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version=1", "--filter-platform=host-tuple"])
        .output()
        .expect("cargo runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).expect("cargo prints JSON");
    let packages = metadata["packages"].as_array().expect("a list of packages");
    let client = packages.iter().find(|package| package["name"] == "etcd-client").expect("etcd-client is a dependency");
    Path::new(client["manifest_path"].as_str().expect("a manifest path")).with_file_name("proto")
}

/// Drops the comments, the calls that are not served, and the types that only those use.
fn prune(set: &mut FileDescriptorSet) {
    set.file.retain(|file| PACKAGES.contains(&file.package()));
    for file in &mut set.file {
        file.source_code_info = None;
        for service in &mut file.service {
            let name = service.name().to_owned();
            service.method.retain(|method| SERVED.iter().any(|p| format!("{name}.{}", method.name()).starts_with(p)));
        }
        file.service.retain(|service| !service.method.is_empty());
        if file.service.is_empty() {
            continue;
        }

        let package = file.package().to_owned();
        let qualified = |name: &str| format!(".{package}.{name}");
        let methods = file.service.iter().flat_map(|service| &service.method);
        let mut unvisited: Vec<_> = methods.flat_map(|method| [method.input_type(), method.output_type()]).collect();
        let mut used = BTreeSet::new();
        while let Some(name) = unvisited.pop() {
            if used.insert(name.to_owned()) {
                let messages = file.message_type.iter().filter(|message| qualified(message.name()) == name);
                unvisited.extend(messages.flat_map(|message| &message.field).map(|field| field.type_name()));
            }
        }
        file.message_type.retain(|message| used.contains(&qualified(message.name())));
        file.enum_type.retain(|enumeration| used.contains(&qualified(enumeration.name())));
    }
}

#[test]
fn the_committed_bindings_match_the_pinned_definitions() {
    let root = definitions();
    let mut set = Config::new()
        .load_fds(&[root.join("etcd/api/etcdserverpb/rpc.proto")], &[root])
        .expect("protoc is installed and accepts the definitions");
    prune(&mut set);
    let fresh = tempfile::tempdir().unwrap();
    tonic_prost_build::configure()
        .build_client(false)
        .build_transport(false)
        .bytes(".")
        .codec_path("crate::codec::Codec")
        .out_dir(fresh.path())
        .compile_fds(set)
        .unwrap();

    for package in PACKAGES {
        let name = format!("{package}.rs");
        let committed = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/generated").join(&name);
        let expected = fs::read_to_string(fresh.path().join(&name)).unwrap();
        if env::var_os("UPDATE_BINDINGS").is_some() {
            fs::write(&committed, &expected).unwrap();
        }
        let same = fs::read_to_string(&committed).unwrap() == expected;
        assert!(same, "src/generated/{name} is out of date; run this test with UPDATE_BINDINGS=1");
    }
}
