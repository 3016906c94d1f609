//! What one idle node with one pod costs: Coracle, and then stock Kubernetes, by the same steps.

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coracle_tests::{Host, Https, Machine, Service, install, install_example_image, pod, wait_for};

use crate::meter::{self, Memory};
use crate::stock::Stock;

const PODS: &str = "/api/v1/namespaces/default/pods";

pub struct Options {
    pub settle: Duration,
    pub measure: Duration,
    /// The folder of stock programs.
    pub stock: PathBuf,
}

pub trait Distribution {
    const NAME: &str;
    const KUBECONFIG: &str;
    /// The files and folders that hold its programs once it runs.
    const PROGRAMS: &str;

    /// Not timed.
    fn install(&self, host: &Host);

    fn launch<'h>(&self, host: &'h Host) -> Vec<Box<dyn Service + 'h>>;
}

struct Coracle;

impl Distribution for Coracle {
    const NAME: &str = "Coracle";
    const KUBECONFIG: &str = "/etc/coracle/kubeconfig.yaml";
    const PROGRAMS: &str = "/usr/local/bin/coracle /var/lib/coracle/bin";

    fn install(&self, host: &Host) {
        install(host);
        install_example_image(host);
    }

    fn launch<'h>(&self, host: &'h Host) -> Vec<Box<dyn Service + 'h>> {
        vec![host.start("coracle", "coracle server")]
    }
}

struct Footprint {
    name: &'static str,
    first_pod: Duration,
    cores: f64,
    written_per_second: f64,
    memory: Vec<Memory>,
    program_bytes: u64,
}

pub fn run(options: &Options) -> Result<()> {
    let ours = measure(&Coracle, options)?;
    let stock = measure(&Stock { programs: options.stock.clone() }, options)?;
    print!("{}{}{}", render_processes(&ours), render_processes(&stock), render_comparison(&ours, &stock));
    Ok(())
}

fn measure<D: Distribution>(distribution: &D, options: &Options) -> Result<Footprint> {
    eprintln!("{}: starting", D::NAME);
    let host = Host::boot("node");
    let _outside = host.connect_outside();
    distribution.install(&host);
    host.run("sync --file-system /var/lib");

    let launched = Instant::now();
    let mut services = distribution.launch(&host);
    let admin = wait_for("the kubeconfig", || Https::from_kubeconfig(&host, D::KUBECONFIG));
    wait_for("the pod to be accepted", || admin.post(PODS, &pod("idle", "exec sleep 86400"))?.object());
    wait_for("the pod to run", || check_pod(&admin));
    let first_pod = launched.elapsed();

    eprintln!("{}: settling for {:?}, then measuring for {:?}", D::NAME, options.settle, options.measure);
    thread::sleep(options.settle);
    let (began, cpu_before, written_before) = (Instant::now(), meter::cpu_time(&host)?, meter::bytes_written(&host)?);
    thread::sleep(options.measure);
    let (elapsed, cpu, written) = (began.elapsed(), meter::cpu_time(&host)?, meter::bytes_written(&host)?);
    let memory = meter::memory(&host)?;

    // A node that has died would look very frugal.
    check_pod(&admin)?;
    for service in &mut services {
        ensure!(service.exit_status().is_none(), "a program of {} ended:\n{}", D::NAME, service.log());
    }
    ensure!(written >= written_before, "a program of {} was replaced during the measurement", D::NAME);
    Ok(Footprint {
        name: D::NAME,
        first_pod,
        cores: (cpu - cpu_before).div_duration_f64(elapsed),
        written_per_second: (written - written_before) as f64 / elapsed.as_secs_f64(),
        memory,
        program_bytes: host.run(&format!("du --bytes --total {} | tail -n 1 | cut -f 1", D::PROGRAMS)).parse()?,
    })
}

fn check_pod(admin: &Https) -> Result<()> {
    let status = admin.get(&format!("{PODS}/idle"))?.object()?["status"].take();
    let container = &status["containerStatuses"][0];
    ensure!(container["ready"] == true && container["restartCount"] == 0, "the pod does not run: {status}");
    Ok(())
}

fn mebibytes(kib: u64) -> f64 {
    kib as f64 / 1024.0
}

fn render_processes(footprint: &Footprint) -> String {
    let row = |memory: &Memory| {
        let [pss, anonymous] = [memory.proportional_kib, memory.anonymous_kib].map(mebibytes);
        format!("{:<32}{pss:>10.1}{anonymous:>10.1}\n", memory.program)
    };
    let rows: String = footprint.memory.iter().map(row).collect();
    format!("\n{:<32}{:>10}{:>10}\n{rows}", format!("{}'s processes (MiB)", footprint.name), "PSS", "Anonymous")
}

fn render_comparison(ours: &Footprint, stock: &Footprint) -> String {
    let row = |label: &str, figure: fn(&Footprint) -> f64| {
        let (ours, stock) = (figure(ours), figure(stock));
        format!("{label:<32}{ours:>10.1}{stock:>10.1}{:>9.2}x\n", ours / stock)
    };
    [
        format!("\n{:<32}{:>10}{:>10}{:>10}\n", "One node, one idle pod", ours.name, stock.name, "Ratio"),
        row("Start to first pod (s)", |f| f.first_pod.as_secs_f64()),
        row("Idle CPU (% of a core)", |f| f.cores * 100.0),
        row("Idle writes (KiB/min)", |f| f.written_per_second * 60.0 / 1024.0),
        row("PSS (MiB)", |f| mebibytes(f.memory.iter().map(|memory| memory.proportional_kib).sum())),
        row("Anonymous memory (MiB)", |f| mebibytes(f.memory.iter().map(|memory| memory.anonymous_kib).sum())),
        row("Programs on disk (MiB)", |f| mebibytes(f.program_bytes / 1024)),
    ]
    .concat()
}
