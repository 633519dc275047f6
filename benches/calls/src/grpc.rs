//! The echo as a unary call of tonic, with raw bytes in place of protobuf.

use std::convert::Infallible;

use anyhow::Result;
use bytes::{Buf, BufMut, Bytes};
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::codegen::{BoxFuture, Context, Poll, Service, http};
use tonic::server::UnaryService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status};

use crate::{Echo, Key, LOOPBACK, spawn_server};

/// The windows and the frames are as large as they need to be never to hold a call back.
const WINDOW: u32 = 32 << 20;
const FRAME: u32 = 1 << 20;

#[derive(Clone)]
pub struct Client(tonic::client::Grpc<Channel>);

impl Echo for Client {
    async fn start(key: Option<&Key>) -> Result<Self> {
        let (mut server, mut scheme) = (Server::builder(), "http");
        if let Some(Key { cert, signing_key }) = key {
            let identity = Identity::from_pem(cert.pem(), signing_key.serialize_pem());
            (server, scheme) =
                (server.tls_config(ServerTlsConfig::new().identity(identity))?, "https");
        }
        let address = spawn_server(async |announce| {
            let incoming = TcpIncoming::bind(LOOPBACK)?.with_nodelay(Some(true));
            announce.send(incoming.local_addr()?)?;
            let server =
                server.initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW);
            Ok(server.max_frame_size(FRAME).serve_with_incoming(Raw, incoming).await?)
        })?;
        let mut endpoint =
            Channel::from_shared(format!("{scheme}://{address}"))?.max_frame_size(FRAME);
        if let Some(key) = key {
            let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(key.cert.pem()));
            endpoint = endpoint.tls_config(tls.domain_name("localhost"))?;
        }
        let endpoint =
            endpoint.initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW);
        Ok(Self(tonic::client::Grpc::new(endpoint.connect().await?)))
    }

    async fn echo(&mut self, body: Bytes) -> Result<Bytes> {
        self.0.ready().await?;
        let path = http::uri::PathAndQuery::from_static("/e/e");
        Ok(self.0.unary(Request::new(body), path, Raw).await?.into_inner())
    }
}

/// The service and its codec.
#[derive(Clone)]
struct Raw;

impl Service<http::Request<Body>> for Raw {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(async { Ok(tonic::server::Grpc::new(Raw).unary(Method, request).await) })
    }
}

struct Method;

impl UnaryService<Bytes> for Method {
    type Response = Bytes;
    type Future = std::future::Ready<Result<Response<Bytes>, Status>>;

    fn call(&mut self, request: Request<Bytes>) -> Self::Future {
        std::future::ready(Ok(Response::new(request.into_inner())))
    }
}

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, body: Bytes, into: &mut EncodeBuf<'_>) -> Result<(), Status> {
        into.put(body);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}
