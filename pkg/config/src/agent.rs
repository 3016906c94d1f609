//! The checked settings of `coracle agent`.

use std::fmt;

use url::Url;

use crate::networks::{port, usable_address};
use crate::values::Values;
use crate::{AddressSettings, Environment, Error, Given, Layout, LogSettings, NodeSettings, Origin, Secret, catalog};

/// `HOST:PORT` of a server's listener.
#[derive(Clone, Debug, PartialEq)]
pub struct ServerAddress(String);

impl ServerAddress {
    fn parse(text: &str) -> Option<Self> {
        let url = Url::parse(text).ok()?;
        let is_plain = url.scheme() == "https" && url.path() == "/" && !text.contains(['@', '?', '#']);
        is_plain.then_some(Self(format!("{}:{}", url.host_str()?, url.port_or_known_default()?)))
    }

    /// The text is not shown, since a token may have been put into it.
    pub(crate) fn from_values(values: &Values) -> Result<Option<Self>, Error> {
        let refuse = || Error::at(&values.origin(&["server"]), "this is not a server's URL; write https://HOST:6443");
        values.text("server").map(|text| Self::parse(&text).ok_or_else(refuse)).transpose()
    }
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentSettings {
    pub layout: Layout,
    pub server: ServerAddress,
    /// An agent that has joined needs none.
    pub token: Option<Secret>,
    pub balancer_port: u16,
    pub log: LogSettings,
    pub node: NodeSettings,
    pub addresses: AddressSettings,
}

impl AgentSettings {
    pub fn load(given: &Given, environment: &Environment) -> Result<Self, Error> {
        let values = &Values::load(given, environment)?;
        values.refuse_unsupported()?;
        for (_, setting) in
            catalog::honoured().filter(|(heading, setting)| !catalog::is_for_agents(heading, setting.name))
        {
            // Variables are often set for a whole shell.
            if let Some(value) =
                values.all(setting.name).iter().find(|value| !matches!(value.origin, Origin::Variable(_)))
            {
                return Err(Error::at(
                    &value.origin,
                    format!("`{}` is a setting of servers; remove it here", setting.name),
                ));
            }
        }
        let missing = || Error::at(&Origin::Flag("server"), "an agent needs a server; add --server https://HOST:6443");
        Ok(Self {
            layout: Layout::from_values(values, environment)?,
            server: ServerAddress::from_values(values)?.ok_or_else(missing)?,
            token: Secret::load(values, "token", "token-file")?,
            balancer_port: values.one("lb-server-port", port)?.unwrap_or(6444),
            log: LogSettings::from_values(values)?,
            node: crate::node::node(values, environment)?,
            addresses: AddressSettings::from_values(values, usable_address)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_https_url_names_a_server() {
        let parse = |text| ServerAddress::parse(text).map(|address| address.to_string());
        assert_eq!(parse("https://A.example/").unwrap(), "a.example:443");
        assert_eq!(parse("https://[fd00::1]:6443").unwrap(), "[fd00::1]:6443");
        assert!(["a:6443", "http://a", "https://u:p@a", "https://a/b"].into_iter().all(|text| parse(text).is_none()));
    }
}
