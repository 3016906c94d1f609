//! The settings of certificates and of encryption at rest.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::values::Values;
use crate::{Environment, Error, Given, Overrides, duration};

const DAY: u64 = 86_400;
/// Kubernetes's clients need the last quarter of the shortest to notice a renewal.
const LIFETIMES: RangeInclusive<Duration> = Duration::from_secs(120)..=Duration::from_secs(3650 * DAY);

pub(crate) fn certificate_lifetime(values: &Values) -> Result<Duration, Error> {
    let parse =
        |text: &str| Some(duration(text)?).filter(|span| LIFETIMES.contains(span)).ok_or("choose from 2m to 3650d");
    Ok(values.one("certificate-lifetime", parse)?.unwrap_or(Duration::from_secs(365 * DAY)))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cipher {
    Secretbox,
    AesCbc,
}

impl Cipher {
    pub fn load(given: &Given, environment: &Environment) -> Result<Self, Error> {
        Self::from_values(&Values::load(given, environment)?)
    }

    fn from_values(values: &Values) -> Result<Self, Error> {
        let parse = |text: &str| {
            [Self::Secretbox, Self::AesCbc]
                .into_iter()
                .find(|cipher| cipher.name() == text)
                .ok_or("choose secretbox or aescbc")
        };
        Ok(values.one("secrets-encryption-provider", parse)?.unwrap_or(Self::Secretbox))
    }

    /// As kube-apiserver calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Secretbox => "secretbox",
            Self::AesCbc => "aescbc",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct EncryptionSettings {
    /// Whether a cluster that has never had encryption is to get it.
    pub is_wanted: bool,
    pub cipher: Cipher,
}

impl EncryptionSettings {
    pub(crate) fn from_values(values: &Values, api_server: &Overrides) -> Result<Option<Self>, Error> {
        let cipher = Cipher::from_values(values)?;
        match (values.switch("secrets-encryption")?, api_server.get("encryption-provider-config")) {
            (is_wanted, None) => Ok(Some(Self { is_wanted, cipher })),
            (false, Some(_)) => Ok(None),
            (true, Some(_)) => {
                let problem = "kube-apiserver has an encryption-provider-config of yours; remove one of the two";
                Err(Error::at(&values.origin(&["secrets-encryption"]), problem))
            }
        }
    }
}
