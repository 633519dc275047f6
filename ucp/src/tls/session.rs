//! One end of a TLS connection, with no I/O.

use std::io::{self, BufRead, Write};
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ClientConnection, Connection, ServerConfig,
    ServerConnection,
};
use ucs::{Error, Result, error};
use uct::transport::Records;

/// One end of a TLS connection.
///
/// What is sealed before the peer has proved who it is waits for that. The handshake's own records come
/// out of [`Records::seal`] too, so until it is over, seal nothing after each [`Records::open`]. After an
/// error, that gives the alert for the peer.
#[derive(Debug)]
pub struct Session(Box<Connection>);

impl Session {
    pub(super) fn client(config: Arc<ClientConfig>, name: ServerName<'static>) -> Result<Self> {
        Ok(Self::new(ClientConnection::new(config, name).map_err(explain)?.into()))
    }

    pub(super) fn server(config: Arc<ServerConfig>) -> Result<Self> {
        Ok(Self::new(ServerConnection::new(config).map_err(explain)?.into()))
    }

    fn new(mut connection: Connection) -> Self {
        connection.set_buffer_limit(None);
        Self(Box::new(connection))
    }

    /// Whether the handshake has not succeeded, or not yet.
    pub fn is_handshaking(&self) -> bool {
        self.0.is_handshaking()
    }

    /// Whether a stream that starts with `bytes` is TLS: a handshake or an alert.
    pub fn is_start(bytes: &[u8]) -> bool {
        matches!(bytes, [21 | 22, 3, ..])
    }
}

impl Records for Session {
    fn seal(&mut self, plain: &[u8], records: &mut dyn FnMut(&[u8])) -> Result<()> {
        if !plain.is_empty() {
            self.0.writer().write_all(plain).map_err(failed)?;
        }
        while self.0.wants_write() {
            self.0.write_tls(&mut Sink(records)).map_err(failed)?;
        }
        Ok(())
    }

    fn open(&mut self, mut records: &[u8], plain: &mut dyn FnMut(&[u8])) -> Result<()> {
        while !records.is_empty() {
            if self.0.read_tls(&mut records).map_err(failed)? == 0 {
                return Err(uct::transport::hung_up());
            }
            self.0.process_new_packets().map_err(explain)?;
            let mut reader = self.0.reader();
            while let Ok(bytes @ [_, ..]) = reader.fill_buf() {
                let length = bytes.len();
                plain(bytes);
                reader.consume(length);
            }
        }
        Ok(())
    }
}

struct Sink<'a>(&'a mut dyn FnMut(&[u8]));

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.0)(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn failed(error: io::Error) -> Error {
    error!(Io, "TLS: {error}")
}

fn explain(error: rustls::Error) -> Error {
    use AlertDescription as Alert;
    use rustls::Error::{AlertReceived, DecryptError, InvalidCertificate, NoCertificatesPresented};
    let cause = match &error {
        InvalidCertificate(CertificateError::ApplicationVerificationFailure) => {
            return error!(
                Rejected,
                "TLS: its key is not the one in its address, or in UCX_ENCRYPT_KEY"
            );
        }
        InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        ) => "its certificate is for another name; UCX_ENCRYPT_NAME says which to expect",
        InvalidCertificate(CertificateError::Other(_)) => {
            "its certificate does not pass with UCX_ENCRYPT_CA, which must be unset if it is self-signed"
        }
        AlertReceived(Alert::UnsupportedCertificate) => "our certificate must allow clientAuth",
        InvalidCertificate(_) => "its certificate does not pass with UCX_ENCRYPT_CA",
        NoCertificatesPresented => "it has no UCX_ENCRYPT_KEY",
        AlertReceived(Alert::CertificateRequired) => "it asks for a certificate in UCX_ENCRYPT_KEY",
        AlertReceived(
            Alert::AccessDenied
            | Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::DecryptError
            | Alert::UnknownCA,
        ) => "it does not trust our key",
        DecryptError => return error!(Io, "TLS: the data was changed on its way"),
        _ => return error!(Rejected, "TLS: {error}"),
    };
    error!(Rejected, "TLS: {cause} ({error})")
}
