//! kube-apiserver's own storage tests. `cmd/kube/storagetest` is the glue that runs them.

use std::process::Command;

use crate::on_each;
use crate::programs::{Database, Kind, from_environment};

async fn the_api_servers_storage_tests_pass(kind: Kind) {
    let database = Database::create(kind).await;
    let mut suite = Command::new(from_environment("CORACLE_TEST_STORAGE_SUITE"));
    let output = suite
        .args(["-test.v", "-test.timeout=10m", "-test.parallel=4"])
        .env("CORACLE_TEST_DSN", database.dsn("NAME"))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let count = |verdict: &str| text.lines().filter(|line| line.starts_with(&format!("    --- {verdict}: "))).count();
    let details: Vec<&str> =
        text.lines().filter(|line| !line.contains("--- PASS") && !line.starts_with("=== ")).collect();
    assert!(output.status.success(), "{}\n{}", details.join("\n"), String::from_utf8_lossy(&output.stderr));
    println!("{} of upstream's tests passed", count("PASS"));
    assert!(count("PASS") > 0 && count("SKIP") == 0, "{text}");
}
on_each!(the_api_servers_storage_tests_pass: sqlite = Sqlite, postgres = Postgres, mariadb = MariaDb);
