//! An agent's keys, and what the cluster has granted for them. Format 1 of `cluster.json` is [`Stored`].

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use coracle_host::files::{self, Access};
use coracle_pki::{Credential, CredentialFiles, JoinToken, OwnKey};
use serde::{Deserialize, Serialize};

use crate::protocol::{self, NameClaim, NodeGrant, NodeRequest, PerIdentity};
use crate::{Error, Problem, Remote};

const FORMAT: u32 = 1;
/// A key that is moved to a file with this ending is replaced at the next join, and removed after it.
pub const OLD_KEY_ENDING: &str = "key-old";
const STEMS: [&str; 4] = ["client-kubelet", "client-kube-proxy", "client-dns", "serving-kubelet"];

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    name: String,
    grant: NodeGrant,
}

pub struct Enrolment {
    pub grant: NodeGrant,
    pub credentials: PerIdentity<Credential>,
}

pub struct Applicant {
    claim: NameClaim,
    keys: PerIdentity<OwnKey>,
    file: PathBuf,
    /// While keys are being replaced: the old ones, and their files.
    predecessors: PerIdentity<OwnKey>,
    retired: Vec<PathBuf>,
}

impl Applicant {
    /// Makes the keys that `dir` lacks.
    pub fn ensure(dir: &Path, claim: NameClaim) -> Result<Self, Error> {
        let load = |paths: [PathBuf; 4]| {
            let [kubelet, kube_proxy, dns, serving] = paths.map(|path| OwnKey::ensure(&path));
            Ok::<_, Error>(PerIdentity { kubelet: kubelet?, kube_proxy: kube_proxy?, dns: dns?, serving: serving? })
        };
        let current = STEMS.map(|stem| CredentialFiles::new(dir, stem).key);
        let earlier = current
            .clone()
            .map(|key| Some(key.with_extension(OLD_KEY_ENDING)).filter(|old| old.exists()).unwrap_or(key));
        let retired = earlier.iter().filter(|path| !current.contains(path)).cloned().collect();
        Ok(Self { claim, keys: load(current)?, file: dir.join("cluster.json"), predecessors: load(earlier)?, retired })
    }

    fn combine(keys: &PerIdentity<OwnKey>, grant: NodeGrant) -> Option<Enrolment> {
        let certificates = &grant.certificates;
        let credentials = PerIdentity {
            kubelet: keys.kubelet.with_certificate(&certificates.kubelet)?,
            kube_proxy: keys.kube_proxy.with_certificate(&certificates.kube_proxy)?,
            dns: keys.dns.with_certificate(&certificates.dns)?,
            serving: keys.serving.with_certificate(&certificates.serving)?,
        };
        Some(Enrolment { grant, credentials })
    }

    /// What the last join gave, if it is whole and is for this name and these keys.
    pub fn load_last(&self) -> Result<Option<Enrolment>, Error> {
        self.load_for(&self.keys)
    }

    fn load_for(&self, keys: &PerIdentity<OwnKey>) -> Result<Option<Enrolment>, Error> {
        let json = files::load(&self.file)?.unwrap_or_default();
        if let Ok(Versioned { format }) = serde_json::from_slice(&json)
            && format > FORMAT
        {
            return Err(Error::NewerFormat { path: self.file.clone(), found: format });
        }
        let stored = serde_json::from_slice::<Stored>(&json).ok().filter(|stored| stored.name == self.claim.name);
        Ok(stored.and_then(|stored| Self::combine(keys, stored.grant)))
    }

    /// Has one server delete this node's Node.
    pub async fn leave(&self, address: &str) -> Result<(), Error> {
        let Enrolment { grant, credentials } = self.load_last()?.ok_or(Error::NoToken)?;
        let remote = Remote::verify(address, None, Some((&grant.server_ca, &credentials.kubelet))).await?;
        remote.post("leave the cluster", protocol::LEAVE, &self.claim).await
    }

    /// Asks one server for certificates, once, and keeps them. `addresses` go into the kubelet's.
    pub async fn join(
        &self,
        address: &str,
        token: Option<&JoinToken>,
        addresses: &[IpAddr],
    ) -> Result<Enrolment, Error> {
        const STEP: &str = "join the cluster";
        let last = self.load_last()?.or(self.load_for(&self.predecessors)?);
        if last.is_none() && token.is_none() {
            return Err(Error::NoToken);
        }
        let known = last.as_ref().map(|last| (last.grant.server_ca.as_str(), &last.credentials.kubelet));
        let remote = Remote::verify(address, token, known).await?;
        let PerIdentity { kubelet, kube_proxy, dns, serving } = &self.keys;
        let [kubelet, kube_proxy, dns, serving] = [kubelet, kube_proxy, dns, serving].map(OwnKey::public_pem);
        let request = NodeRequest {
            token: token.map(|token| token.expose().to_owned()),
            claim: self.claim.clone(),
            addresses: addresses.to_vec(),
            public_keys: PerIdentity { kubelet, kube_proxy, dns, serving },
            release: Some(coracle_bundle::Release::own()),
        };
        let grant: NodeGrant = remote.post(STEP, protocol::NODE, &request).await?;
        let problem = Problem::Strange("the certificates are for other keys".to_owned());
        let enrolment = Self::combine(&self.keys, grant.clone()).ok_or(Error::Remote {
            step: STEP,
            address: address.to_owned(),
            problem,
        })?;
        let stored = Stored { format: FORMAT, name: self.claim.name.clone(), grant };
        files::ensure_file(&self.file, &serde_json::to_vec(&stored).expect("a grant is valid JSON"), Access::PRIVATE)?;
        self.retired.iter().try_for_each(|path| files::ensure_absent(path))?;
        Ok(enrolment)
    }
}
