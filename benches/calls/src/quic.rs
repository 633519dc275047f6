//! The echo as one stream of quinn for each call. QUIC is always encrypted.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{ClientConfig, Connection, Endpoint, ServerConfig};

use crate::{Echo, Key, LOOPBACK, make_key, spawn_server};

const LONGEST: usize = 1 << 20;

#[derive(Clone)]
pub struct Client(Connection);

impl Echo for Client {
    async fn start(_: Option<&Key>) -> Result<Self> {
        let identity = make_key()?;
        let (certificate, key) =
            (identity.cert.der(), PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der()));
        let config = ServerConfig::with_single_cert(vec![certificate.clone()], key.into())?;
        let address = spawn_server(async |announce| {
            let endpoint = Endpoint::server(config, LOOPBACK)?;
            announce.send(endpoint.local_addr()?)?;
            let connection = endpoint.accept().await.context("the endpoint is closed")?.await?;
            while let Ok((mut send, mut receive)) = connection.accept_bi().await {
                tokio::spawn(async move {
                    send.write_chunk(receive.read_to_end(LONGEST).await?.into()).await?;
                    anyhow::Ok(send.finish()?)
                });
            }
            Ok(())
        })?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;
        let config = ClientConfig::with_root_certificates(Arc::new(roots))?;
        Ok(Self(Endpoint::client(LOOPBACK)?.connect_with(config, address, "localhost")?.await?))
    }

    async fn echo(&mut self, body: Bytes) -> Result<Bytes> {
        let (mut send, mut receive) = self.0.open_bi().await?;
        send.write_chunk(body).await?;
        send.finish()?;
        Ok(receive.read_to_end(LONGEST).await?.into())
    }
}
