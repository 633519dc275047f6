//! The certificates of listeners and their clients, from the files that the settings name.

use std::fmt::Display;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoClientAuth, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use ucs::config::{Config, Setting, Source};
use ucs::{Error, Result, error};

use super::pin::Pinned;
use super::{PROVIDER, Session, client_config, server_config};

pub(super) const KEY: Setting<String> = Setting::new(
    "ENCRYPT_KEY",
    "",
    "A PEM file with a private key and its certificates, for listeners and their clients. Without \
     UCX_ENCRYPT_CA the other end must have the same file, which 'ucx-info --make-key FILE' makes.",
)
.trusted();

pub(super) const AUTHORITIES: Setting<String> = Setting::new(
    "ENCRYPT_CA",
    "",
    "A PEM file with the authorities, one of which must have signed the other end's certificate.",
)
.trusted();

pub(super) const NAME: Setting<String> = Setting::new(
    "ENCRYPT_NAME",
    "",
    "With UCX_ENCRYPT_CA, the name that a listener's certificate must have, in place of the host \
     name or IP address that is dialled.",
)
.trusted();

pub(super) const ANY_CLIENT: Setting<bool> = Setting::new(
    "ENCRYPT_ANY_CLIENT",
    "n",
    "Whether a listener that encrypts admits clients which have no certificate.",
)
.trusted();

#[derive(Debug)]
pub(super) struct Certificates {
    client: Option<Arc<ClientConfig>>,
    server: Option<Arc<ServerConfig>>,
    /// The name to ask of every listener.
    name: Option<ServerName<'static>>,
}

type Verifiers = (Arc<dyn ServerCertVerifier>, Arc<dyn ClientCertVerifier>);

impl Certificates {
    pub(super) fn are_named(config: &Config) -> bool {
        let names = [KEY, AUTHORITIES].map(|setting| setting.description().name);
        let entries =
            names.into_iter().flat_map(|name| [config.lookup(name), config.lookup_trusted(name)]);
        entries.flatten().any(|entry| !entry.value.is_empty())
    }

    pub(super) fn read(config: &Config) -> Result<Self> {
        let key = given(config, &KEY, read_key)?;
        let mut name = given(config, &NAME, server_name)?;
        let verifiers = given(config, &AUTHORITIES, read_authorities)?.or_else(|| {
            let pinned = Arc::new(Pinned::Certificate(key.as_ref()?.cert[0].clone()));
            // No name is checked, so none is sent.
            name = Some(std::net::Ipv4Addr::UNSPECIFIED.into());
            Some((pinned.clone(), pinned))
        });
        let Some((of_servers, mut of_clients)) = verifiers else {
            return Ok(Self { client: None, server: None, name });
        };
        if ANY_CLIENT.read(config)? {
            of_clients = Arc::new(NoClientAuth);
        }
        let key = key.map(|key| Arc::new(SingleCertAndKey::from(key)));
        let server = key.clone().map(|key| server_config(of_clients, key));
        Ok(Self { client: Some(client_config(of_servers, key)), server, name })
    }

    pub(super) fn client(&self, host: &str) -> Result<Session> {
        let config = self.client.clone().ok_or_else(|| lacks_key("a listener's client"))?;
        let name = self.name.clone().map_or_else(|| server_name(host), Ok);
        Session::client(config, name.map_err(|reason| error!(InvalidParam, "{host}: {reason}"))?)
    }

    pub(super) fn server(&self) -> Result<Session> {
        Session::server(self.server.clone().ok_or_else(|| lacks_key("a listener"))?)
    }
}

fn lacks_key(who: &str) -> Error {
    error!(
        InvalidParam,
        "with UCX_ENCRYPT on, {who} needs a key in UCX_ENCRYPT_KEY: one that UCX_ENCRYPT_CA has signed, \
         or else one from `ucx-info --make-key FILE` that both ends share"
    )
}

/// What `read` makes of a setting's text, unless that is empty.
fn given<T>(
    config: &Config,
    setting: &Setting<String>,
    read: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    let (name, text) = (setting.description().name, setting.read(config)?);
    let value = (!text.is_empty()).then(|| read(&text)).transpose();
    value.map_err(|reason| error!(InvalidParam, "UCX_{name}={text}: {reason}"))
}

fn server_name(host: &str) -> Result<ServerName<'static>, String> {
    let host = host.trim_matches(['[', ']']).split('%').next().unwrap_or(host);
    host.to_owned().try_into().map_err(|_| "it is no host name or IP address".to_owned())
}

fn read_key(path: &str) -> Result<CertifiedKey, String> {
    let text = read_pem(path)?;
    let key = PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|error| format!("it has no private key in PEM without a password ({error})"))?;
    CertifiedKey::from_der(certificates(&text)?, key, &PROVIDER).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => "its first certificate is not that of its key".into(),
        rustls::Error::InvalidCertificate(_) => format!("its certificate must be X.509 version 3, which `openssl x509` makes only with -extfile ({error})"),
        rustls::Error::General(_) => "its key must be RSA of 2048 bits or more, P-256, P-384 or Ed25519".into(),
        other => describe(other),
    })
}

fn read_authorities(path: &str) -> Result<Verifiers, String> {
    let text = read_pem(path)?;
    let mut roots = RootCertStore::empty();
    certificates(&text)?.into_iter().try_for_each(|it| roots.add(it)).map_err(describe)?;
    let (roots, provider) = (Arc::new(roots), || Arc::clone(&PROVIDER));
    let of_servers = WebPkiServerVerifier::builder_with_provider(Arc::clone(&roots), provider());
    let of_clients = WebPkiClientVerifier::builder_with_provider(roots, provider());
    Ok((of_servers.build().map_err(describe)?, of_clients.build().map_err(describe)?))
}

fn read_pem(path: &str) -> Result<String, String> {
    ucs::read_text(path.as_ref(), "PEM file", 16 << 20).map_err(describe)
}

fn certificates(text: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    Some(all.map_err(describe)?)
        .filter(|all| !all.is_empty())
        .ok_or("it has no certificate in PEM".into())
}

fn describe(error: impl Display) -> String {
    error.to_string()
}
