//! An OTLP receiver that decodes the official protobufs, over HTTP or gRPC.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

#[derive(Debug, Default)]
pub(crate) struct Received {
    pub(crate) spans: Vec<Span>,
    pub(crate) logs: Vec<LogRecord>,
    pub(crate) resource: Vec<KeyValue>,
    pub(crate) headers: HeaderMap,
}

pub(crate) struct Collector {
    pub(crate) address: SocketAddr,
    pub(crate) received: Arc<Mutex<Received>>,
    _runtime: Runtime,
}

impl Collector {
    pub(crate) fn start(is_grpc: bool) -> Self {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, received) = (listener.local_addr().unwrap(), Arc::default());
        runtime.spawn(accept(listener, is_grpc, Arc::clone(&received)));
        Self { address, received, _runtime: runtime }
    }
}

async fn accept(listener: TcpListener, is_grpc: bool, received: Arc<Mutex<Received>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let received = received.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let received = received.clone();
            async move {
                let (head, body) = request.into_parts();
                // gRPC puts a flag and a length before each message.
                let prefix = if is_grpc { 5 } else { 0 };
                let message = body.collect().await.unwrap().to_bytes().slice(prefix..);
                received.lock().unwrap().add(head.uri.path(), head.headers, message);
                let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                let empty = Full::new(Bytes::from(vec![0; prefix]));
                Ok::<_, Infallible>(Response::new(empty.with_trailers(async { Some(Ok(ok)) })))
            }
        });
        let stream = TokioIo::new(stream);
        tokio::spawn(async move {
            let http2 = http2::Builder::new(TokioExecutor::new());
            match is_grpc {
                true => http2.serve_connection(stream, service).await,
                false => http1::Builder::new().serve_connection(stream, service).await,
            }
        });
    }
}

impl Received {
    fn add(&mut self, path: &str, headers: HeaderMap, message: Bytes) {
        self.headers = headers;
        match path {
            "/v1/traces" | "/opentelemetry.proto.collector.trace.v1.TraceService/Export" => {
                for batch in ExportTraceServiceRequest::decode(message).unwrap().resource_spans {
                    self.resource = batch.resource.unwrap().attributes;
                    self.spans.extend(batch.scope_spans.into_iter().flat_map(|scope| scope.spans));
                }
            }
            "/v1/logs" | "/opentelemetry.proto.collector.logs.v1.LogsService/Export" => {
                for batch in ExportLogsServiceRequest::decode(message).unwrap().resource_logs {
                    self.logs
                        .extend(batch.scope_logs.into_iter().flat_map(|scope| scope.log_records));
                }
            }
            _ => panic!("unexpected path {path}"),
        }
    }
}
