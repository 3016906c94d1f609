#![expect(clippy::unwrap_used, reason = "tests fail by panicking")]

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use coracle_host::process::{Process, Signal};
use coracle_supervisor::*;

fn supervisor(dir: &Path, grace: u64) -> Supervisor {
    let environment = [("PATH".into(), "/usr/bin:/bin".into()), ("DIR".into(), dir.into())].into();
    let options = Options::new(dir.join("logs"), dir.join("run"), environment);
    Supervisor::new(Options { stop_grace: Duration::from_secs(grace), ..options }).unwrap()
}

fn shell(name: &'static str, script: &str, lifetime: Lifetime) -> Program {
    Program { lifetime, ..Program::ours(name, "/bin/sh".into(), vec!["-c".into(), script.into()]) }
}

/// The process that last announced itself under `name`, if it is alive.
fn announced(dir: &Path, name: &str) -> Option<Process> {
    Process::find(fs::read_to_string(dir.join(name)).ok()?.trim().parse().ok()?)
}

/// Starts a shell that runs `prelude`, announces itself, and waits.
async fn start(supervisor: &Supervisor, dir: &Path, name: &'static str, prelude: &str, lifetime: Lifetime) -> Process {
    let script = format!("{prelude}\necho $$ >$DIR/{name}; while :; do sleep 0.05; done");
    let probe = async || announced(dir, name).map(drop).ok_or_else(String::new);
    supervisor.start(shell(name, &script, lifetime), probe).await.unwrap();
    announced(dir, name).unwrap()
}

#[tokio::test]
async fn a_killed_program_is_restarted_and_its_output_is_logged() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, supervisor) = (dir.path(), supervisor(dir.path(), 60));
    let first = start(&supervisor, dir, "a", "echo out; echo err >&2", Lifetime::Ours).await;
    first.signal(Signal::KILL);
    wait_until(async || announced(dir, "a").filter(|next| *next != first).map(drop).ok_or_else(String::new))
        .await
        .unwrap();
    supervisor.stop().await;
    assert!(fs::read_to_string(dir.join("logs/a.log")).unwrap().starts_with("out\nerr\nout\nerr\n"));
    assert_eq!(announced(dir, "a"), None);
}

#[tokio::test]
async fn a_handle_holds_its_program_and_hears_of_its_end() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, supervisor) = (dir.path(), supervisor(dir.path(), 60));
    let program = shell("a", "echo $$ >$DIR/a; exec sleep 600", Lifetime::Ours);
    let mut handle =
        supervisor.start(program, async || announced(dir, "a").map(drop).ok_or_else(String::new)).await.unwrap();
    let process = announced(dir, "a").unwrap();
    let is_in_state = async |state: &str| {
        let status = fs::read_to_string(format!("/proc/{}/status", process.pid)).unwrap();
        if status.contains(state) { Ok(()) } else { Err(status) }
    };
    let held = handle.hold();
    wait_until(|| is_in_state("(stopped)")).await.unwrap();
    drop(held);
    wait_until(|| is_in_state("(sleeping)")).await.unwrap();

    assert!(tokio::time::timeout(Duration::ZERO, handle.interrupted()).await.is_err());
    process.signal(Signal::KILL);
    tokio::time::timeout(Duration::from_secs(120), handle.interrupted()).await.unwrap();
    supervisor.stop().await;
}

#[tokio::test]
async fn programs_stop_in_reverse() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, supervisor) = (dir.path(), supervisor(dir.path(), 60));
    for name in ["a", "b", "c"] {
        start(&supervisor, dir, name, &format!("trap 'echo {name} >>$DIR/order; exit' TERM"), Lifetime::Ours).await;
    }
    supervisor.stop().await;
    assert_eq!(fs::read_to_string(dir.join("order")).unwrap(), "c\nb\na\n");
}

#[tokio::test]
async fn a_program_that_ignores_the_request_to_stop_is_killed() {
    let dir = tempfile::tempdir().unwrap();
    let supervisor = supervisor(dir.path(), 0);
    let stubborn = start(&supervisor, dir.path(), "a", "trap '' TERM", Lifetime::Ours).await;
    supervisor.stop().await;
    assert!(!stubborn.is_alive());
}

#[tokio::test]
async fn an_exit_before_readiness_fails_the_start_with_the_last_words() {
    let dir = tempfile::tempdir().unwrap();
    let supervisor = supervisor(dir.path(), 60);
    for (script, expected) in [
        ("echo usage; echo unknown flag >&2; echo; exit 3", "(exit status: 3): unknown flag;"),
        ("echo 'F0102 hook failed'; echo 'I0102 tick'; exit 255", "(exit status: 255): F0102 hook failed;"),
        ("echo 'panic: nil map'; echo frame; exit 2", "(exit status: 2): panic: nil map;"),
    ] {
        let error =
            supervisor.start(shell("a", script, Lifetime::Ours), async || Err(String::new())).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test]
async fn a_lasting_program_is_adopted_until_its_version_changes() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let run = async |version: &str| {
        let supervisor = supervisor(dir, 60);
        let process = start(
            &supervisor,
            dir,
            "a",
            "",
            Lifetime::Lasting { version: version.into(), records: dir.join("lasting") },
        )
        .await;
        supervisor.stop().await;
        stop_leftovers(&dir.join("run")).await.unwrap();
        process
    };
    let (first, adopted, replaced) = (run("1").await, run("1").await, run("2").await);
    let alive = (first.is_alive(), replaced.is_alive());
    stop_leftovers(&dir.join("lasting")).await.unwrap();
    assert_eq!((first, alive, replaced.is_alive()), (adopted, (false, true), false));
}

#[test]
fn a_log_never_outgrows_two_files() {
    let dir = tempfile::tempdir().unwrap();
    let mut log = RotatingLog::open(dir.path().join("log")).unwrap();
    (0..14).for_each(|_| log.write_all(&vec![b'x'; 1 << 20]).unwrap());
    let sizes = ["log", "log.1"].map(|name| fs::metadata(dir.path().join(name)).unwrap().len());
    assert_eq!((sizes, fs::read_dir(dir.path()).unwrap().count()), ([2 << 20, RotatingLog::LIMIT], 2));
}
