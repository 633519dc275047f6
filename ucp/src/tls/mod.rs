//! TLS 1.3, from `rustls`, for everything that a context sends over TCP.
//!
//! | Callee | The caller checks | The callee checks |
//! |---|---|---|
//! | A worker | Its raw public key, against the hash in its address | The token, which is sent inside TLS |
//! | A listener | Its certificate | The caller's certificate |
//!
//! The service thread makes each handshake. If the socket becomes a lane's, the session goes with it to
//! the transport, as a [`Cipher`](uct::transport::Cipher).
#![forbid(unsafe_code)]

mod certificates;
mod pin;
mod session;

use std::sync::{Arc, LazyLock};

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{cipher_suite, sign};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoClientAuth, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ServerConfig};
use ucs::config::{Auto, Config, Description, Setting, Value};
use ucs::{Result, error};
use uct::filter::Transports;
use uct::{Capabilities, Features, Reach};

use self::certificates::Certificates;
pub(crate) use self::pin::Pin;
use self::pin::Pinned;
pub use self::session::Session;

const ENCRYPT: Setting<Auto<bool>> = Setting::new(
    "ENCRYPT",
    "auto",
    "Whether everything that crosses the network is encrypted with TLS 1.3. With 'auto' it is if \
     UCX_ENCRYPT_KEY or UCX_ENCRYPT_CA is set. Peers that differ are refused.",
);

const EXCEPT: Setting<String> = Setting::new(
    "ENCRYPT_EXCEPT",
    "",
    "The transports that cannot encrypt, such as rc and ud, but may be used in clear all the same.",
)
.trusted();

pub(crate) const SETTINGS: &[Description] = &[
    ENCRYPT.description(),
    certificates::KEY.description(),
    certificates::AUTHORITIES.description(),
    certificates::NAME.description(),
    certificates::ANY_CLIENT.description(),
    EXCEPT.description(),
];

/// The cause that both ends give, so it names neither.
pub const MISMATCH: &str = "UCX_ENCRYPT is on at only one of the two ends";

/// A frame is encrypted whole before any of it is written, so it should fit in a core's cache.
const MAX_FRAME: usize = (128 << 10) + 64;

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let cipher_suites = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
    ];
    #[allow(deprecated, reason = "the post-quantum provider is a far larger C library to build")]
    let ring = rustls::crypto::ring::default_provider();
    Arc::new(CryptoProvider { cipher_suites, ..ring })
});

/// The keys of a context that encrypts.
#[derive(Debug)]
pub struct Encryption {
    /// The hash of the public key that the context's workers present, which is made for it alone.
    pub(crate) pin: Pin,
    workers: Arc<ServerConfig>,
    certificates: Certificates,
    exceptions: Transports,
}

impl Encryption {
    /// Reads the settings and the files that they name. The result is `None` if encryption is off.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        // The working directory's `ucx.conf` can turn encryption on, but never off.
        let is_on = ENCRYPT.read(config)?.get() == Some(true)
            || ENCRYPT
                .trusted()
                .read(config)?
                .get()
                .unwrap_or_else(|| Certificates::are_named(config));
        if !is_on {
            return Ok(None);
        }
        let exceptions = EXCEPT.read(config)?;
        let exceptions = Transports::parse(&exceptions)
            .and_then(|it| if it.allows("") { Err("list them by name".into()) } else { Ok(it) })
            .map_err(|reason| error!(InvalidParam, "UCX_ENCRYPT_EXCEPT={exceptions}: {reason}"))?;
        let (pin, key) = make_key().ok_or_else(|| error!(Io, "cannot make a key for TLS"))?;
        let key = Arc::new(AlwaysResolvesServerRawPublicKeys::new(Arc::new(key)));
        let workers = server_config(Arc::new(NoClientAuth), key);
        Ok(Some(Self { pin, workers, certificates: Certificates::read(config)?, exceptions }))
    }

    /// Starts a session with the listener at `host`, which is a name or an IP address.
    pub fn to_listener(&self, host: &str) -> Result<Session> {
        self.certificates.client(host)
    }

    /// Starts a session with a listener's client.
    pub fn as_listener(&self) -> Result<Session> {
        self.certificates.server()
    }

    pub(crate) fn to_worker(pin: Pin) -> Result<Session> {
        // An IP address is not sent in the handshake, and the pin makes it irrelevant.
        let name = std::net::Ipv4Addr::UNSPECIFIED.into();
        Session::client(client_config(Arc::new(Pinned::Key(pin)), None), name)
    }

    pub(crate) fn as_worker(&self) -> Result<Session> {
        Session::server(Arc::clone(&self.workers))
    }

    /// What is left of the `capabilities` of a `transport`'s device, or why it must not be used.
    pub(crate) fn admit(
        &self,
        transport: &str,
        capabilities: Capabilities,
    ) -> Result<Capabilities> {
        if capabilities.features.contains(Features::SOCKET | Features::ENCRYPT) {
            let max_gathered = capabilities.max_gathered.min(MAX_FRAME);
            return Ok(Capabilities { max_gathered, ..capabilities });
        }
        let reason = match capabilities.reach {
            Reach::Network if capabilities.features.contains(Features::SOCKET) => String::new(),
            Reach::Network if !self.exceptions.allows(transport) => {
                format!("; UCX_ENCRYPT_EXCEPT={transport} allows it in clear")
            }
            _ => return Ok(capabilities),
        };
        Err(error!(NoDevice, "UCX_ENCRYPT is on, and it cannot encrypt{reason}"))
    }
}

fn make_key() -> Option<(Pin, CertifiedKey)> {
    let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).ok()?;
    let key = sign::any_eddsa_type(&document.as_ref().into()).ok()?;
    let public = key.public_key()?.to_vec();
    Some((Pin::of(&public), CertifiedKey::new(vec![public.into()], key)))
}

fn client_config(
    verifier: Arc<dyn ServerCertVerifier>,
    key: Option<Arc<SingleCertAndKey>>,
) -> Arc<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(Arc::clone(&PROVIDER))
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("the provider has suites of TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let mut config = match key {
        Some(key) => builder.with_client_cert_resolver(key),
        None => builder.with_no_client_auth(),
    };
    config.resumption = Resumption::disabled();
    Arc::new(config)
}

fn server_config(
    verifier: Arc<dyn ClientCertVerifier>,
    key: Arc<dyn ResolvesServerCert>,
) -> Arc<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(Arc::clone(&PROVIDER))
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("the provider has suites of TLS 1.3")
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(key);
    config.send_tls13_tickets = 0;
    Arc::new(config)
}
