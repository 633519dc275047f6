//! Trusting one known key or certificate, with no authority.

use ring::digest::{SHA256, digest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{verify_tls13_signature, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible,
    SignatureScheme,
};
use serde::{Deserialize, Serialize};

use super::PROVIDER;

/// The first half of a public key's SHA-256. An address must stay small, and to pass for a given worker
/// takes a second preimage, not a collision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pin([u8; 16]);

impl Pin {
    pub(super) fn of(key: &[u8]) -> Self {
        Self(*digest(&SHA256, key).as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }
}

/// What the peer must present, and prove that it has the private key of.
#[derive(Debug)]
pub(super) enum Pinned {
    /// A raw public key, as in RFC 7250.
    Key(Pin),
    Certificate(CertificateDer<'static>),
}

type Signed = Result<HandshakeSignatureValid, Error>;

impl Pinned {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        let is_same = match self {
            Self::Key(pin) => Pin::of(presented) == *pin,
            Self::Certificate(certificate) => certificate == presented,
        };
        is_same.then_some(()).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

/// The two traits declare these methods alike.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Signed {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            presented: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Signed {
            let algorithms = &PROVIDER.signature_verification_algorithms;
            match self {
                Self::Key(_) => {
                    let key = presented.as_ref().into();
                    verify_tls13_signature_with_raw_key(message, &key, signature, algorithms)
                }
                Self::Certificate(_) => {
                    verify_tls13_signature(message, presented, signature, algorithms)
                }
            }
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            PROVIDER.signature_verification_algorithms.supported_schemes()
        }

        fn requires_raw_public_keys(&self) -> bool {
            matches!(self, Self::Key(_))
        }
    };
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for Pinned {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}
