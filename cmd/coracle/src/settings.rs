//! The settings that a command goes by.

use clap::ArgMatches;
use coracle_config::{Environment, Given, ServiceOptions};
use coracle_service::Installed;

pub struct Context {
    pub given: Given,
    pub environment: Environment,
    /// The one whose options fill in for what was not given.
    pub service: Option<Installed>,
}

impl Context {
    pub fn of(matches: &ArgMatches) -> Self {
        Self::around(Given::from_matches(matches))
    }

    /// A damaged record must not take away the commands for mending it.
    pub fn around(given: Given) -> Self {
        let environment = Environment::load();
        let data_dir = |given: &Given, environment: &Environment| {
            coracle_config::load_data_dir(given, environment).ok().flatten().and_then(|dir| dir.canonicalize().ok())
        };
        let (asked, services) = (data_dir(&given, &environment), Installed::load_all().unwrap_or_default());
        for service in services {
            let options = service.load_options().unwrap_or_else(|error| {
                eprintln!("warning: {error}");
                ServiceOptions { flags: service.flags.clone(), ..ServiceOptions::default() }
            });
            let (own, variables) = options.beneath(Given::default(), &environment.without_variables());
            let its = data_dir(&own, &variables).unwrap_or_else(|| coracle_config::User::Root.data_dir());
            if !given.picks_installation(&environment) || asked == Some(its) {
                let (given, environment) = options.beneath(given, &environment);
                return Self { given, environment, service: Some(service) };
            }
        }
        Self { given, environment, service: None }
    }
}
