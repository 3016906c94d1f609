//! Releases to install and to upgrade to, made from the file under test.

use std::fs;
use std::path::Path;

use crate::{Host, Machine, Service, product, wait_for};

pub const URL: &str = "http://127.0.0.1:8000";
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
const TRAILER_LEN: usize = 52;

/// Makes `folder` a release of `binary`, which is on that machine.
pub fn publish(machine: &dyn Machine, binary: &str, folder: &str) {
    machine
        .upload(&Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("install.sh"), &format!("{folder}/install.sh"));
    let name = format!("coracle-{ARCHITECTURE}");
    machine.run(&format!("mv {binary} {folder}/{name}; cd {folder}; sha256sum {name} >sha256sum-{ARCHITECTURE}.txt"));
}

/// Serves `/opt/release` at [`URL`].
pub fn serve(machine: &dyn Machine) -> Box<dyn Service + '_> {
    let server = machine.start("releases", "busybox httpd -f -p 127.0.0.1:8000 -h /opt/release");
    wait_for("the releases", || machine.command(&format!("curl -s {URL}")).attempt());
    server
}

/// The program, its archive, and the trailer.
fn parts() -> (Vec<u8>, Vec<u8>, Vec<u8>) {
    let mut program = fs::read(product()).expect("cannot read the product");
    let trailer = program.split_off(program.len() - TRAILER_LEN);
    let length = trailer[32..40].iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    let archive = program.split_off(program.len() - length);
    (program, archive, trailer)
}

fn save(host: &Host, path: &str, parts: &[&[u8]]) {
    fs::write(host.path(path), parts.concat()).expect("cannot write a binary");
    host.run(&format!("chmod 755 {path}"));
}

/// Writes a release that works, names a later patch of Kubernetes, and has a bundle with another digest.
pub fn write_successor(host: &Host, path: &str) {
    let (mut program, mut archive, trailer) = parts();
    let pin = b"\tk8s.io/kubernetes v1.";
    let at = program.windows(pin.len()).position(|window| window == pin).expect("the binary has no pin");
    program[at + pin.len() + "NN.".len()] = b'9';
    // An empty frame that zstd skips.
    archive.extend([0x50, 0x2a, 0x4d, 0x18, 0, 0, 0, 0]);
    save(host, path, &[&archive]);
    let digest = host.run(&format!("sha256sum {path}"));
    let digest = Vec::from_iter((0..32).map(|n| u8::from_str_radix(&digest[2 * n..][..2], 16).expect("it is hex")));
    save(host, path, &[&program, &archive, &digest, &(archive.len() as u64).to_be_bytes(), &trailer[40..]]);
}

/// Writes a release that has a sound bundle, names this version of Kubernetes, and runs `script` as its server.
pub fn write_impostor(host: &Host, path: &str, kubernetes: &str, script: &str) {
    let (_, archive, trailer) = parts();
    let banner = format!("coracle version v99.0.0 (Kubernetes {kubernetes})");
    let program = format!("#!/bin/sh\nif [ \"$1\" = --version ]; then echo '{banner}'; exit; fi\n{script}\nexit 1\n");
    save(host, path, &[program.as_bytes(), &archive, &trailer]);
}
