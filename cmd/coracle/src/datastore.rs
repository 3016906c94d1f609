//! `coracle datastore`: the etcd endpoint alone, in place of kine.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use coracle_config::LogSettings;
use coracle_endpoint::{Monitor, ServerTls, TcpEndpoint, UnixEndpoint};
use coracle_store::{Dsn, Options, Store, TlsFiles};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

/// Serve etcd's API from SQLite, PostgreSQL or MySQL, with /health and /metrics
#[derive(Parser)]
#[command(name = "datastore")]
struct Flags {
    /// sqlite:///abs/path.db, postgres://... or mysql://...; use the variable if it holds a password
    #[arg(long, env = "CORACLE_DATASTORE_ENDPOINT", hide_env_values = true, value_name = "DSN")]
    endpoint: String,
    /// HOST:PORT, or unix://PATH
    #[arg(long, default_value = "127.0.0.1:2379", value_name = "ADDRESS")]
    listen_address: String,
    /// CA of the database's certificate
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Client certificate for the database
    #[arg(long, value_name = "FILE")]
    cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Encrypt the connection to the database, but accept any certificate
    #[arg(long)]
    skip_verify: bool,
    /// Serve TLS with this certificate
    #[arg(long, value_name = "FILE", requires = "server_key_file")]
    server_cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "server_cert_file")]
    server_key_file: Option<PathBuf>,
    /// Admit only clients with a certificate from this CA
    #[arg(long, value_name = "FILE", requires = "server_cert_file")]
    trusted_ca_file: Option<PathBuf>,
    /// Also serve /health and /metrics here, without TLS and without the data; 0 for nowhere
    #[arg(long, default_value = "0", value_name = "HOST:PORT")]
    metrics_bind_address: String,
    /// How often an idle watch that asked for it is told the revision
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = duration)]
    watch_progress_notify_interval: Duration,
    /// Log in detail
    #[arg(long)]
    debug: bool,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    Some(coracle_config::duration(text)?).filter(|span| !span.is_zero()).ok_or("write more than zero, such as 5s")
}

pub fn command() -> clap::Command {
    Flags::command()
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let flags = Flags::from_arg_matches(matches)?;
    crate::logging::init(&LogSettings { debug: flags.debug, ..LogSettings::default() })?;
    coracle_host::privileges::raise_open_file_limit().context("cannot raise the limit on open files")?;
    crate::lifetime::runtime()?.block_on(async { serve(flags, crate::lifetime::stop_on_signals()?).await })
}

enum Listener {
    Unix(UnixEndpoint),
    Tcp(TcpEndpoint),
}

async fn listen(flags: &Flags) -> Result<Listener> {
    let files = flags.server_cert_file.clone().zip(flags.server_key_file.clone());
    let tls = files.map(|(cert, key)| ServerTls { cert, key, client_ca: flags.trusted_ca_file.clone() });
    let address = match flags.listen_address.split_once("://") {
        Some(("unix", path)) if tls.is_none() => return Ok(Listener::Unix(UnixEndpoint::bind(Path::new(path))?)),
        Some(("tcp", address)) => address,
        Some(_) => bail!("cannot listen at {}; write HOST:PORT, or unix://PATH without TLS", flags.listen_address),
        None => &flags.listen_address,
    };
    let endpoint = TcpEndpoint::bind(address, tls.as_ref()).await?;
    if !endpoint.address().ip().is_loopback() && flags.trusted_ca_file.is_none() {
        warn!(address, "anyone who reaches this port can read and change everything; add --trusted-ca-file");
    }
    Ok(Listener::Tcp(endpoint))
}

async fn serve(flags: Flags, stop: CancellationToken) -> Result<()> {
    let tls = TlsFiles {
        ca: flags.ca_file.clone(),
        cert: flags.cert_file.clone(),
        key: flags.key_file.clone(),
        skip_verify: flags.skip_verify,
    };
    let dsn = Dsn::parse(&flags.endpoint, &tls)?;
    let listener = listen(&flags).await?;
    let monitor_port = match flags.metrics_bind_address.as_str() {
        "0" => None,
        address => Some(TcpEndpoint::bind(address, None).await?),
    };
    let options = Options { progress_interval: flags.watch_progress_notify_interval, ..Options::default() };
    let Some(store) = stop.run_until_cancelled(Store::open(&dsn, options)).await.transpose()? else { return Ok(()) };

    let monitor = Monitor::new(store.clone());
    let announce = |url: String| info!(url, revision = store.revision(), "serving {dsn}");
    let serving = async {
        let _stop_the_store = stop.drop_guard_ref();
        match listener {
            Listener::Unix(endpoint) => {
                announce(endpoint.url());
                endpoint.serve_monitored(monitor.clone(), stop.clone()).await
            }
            Listener::Tcp(endpoint) => {
                announce(endpoint.url());
                endpoint.serve(monitor.clone(), stop.clone()).await;
                Ok(())
            }
        }
    };
    let running = async {
        let _stop_the_endpoint = stop.drop_guard_ref();
        store.run(stop.clone()).await
    };
    let monitoring = async {
        if let Some(port) = monitor_port {
            port.serve_pages(monitor.clone(), stop.clone()).await;
        }
    };
    let (served, ran, ()) = tokio::join!(serving, running, monitoring);
    store.close().await;
    ran?;
    Ok(served?)
}
