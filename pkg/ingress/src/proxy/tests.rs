//! A worker between real sockets on loopback.

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;
use crate::table::{Backend, Options, PathMatch, Plain, Route, Site, Table};

fn bind() -> (std::net::TcpListener, SocketAddr) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Nothing listens there.
fn closed() -> SocketAddr {
    bind().1
}

fn backend<F: Future<Output = ()> + Send + 'static>(serve: fn(TcpStream) -> F) -> SocketAddr {
    let (listener, address) = bind();
    let listener = TcpListener::from_std(listener).unwrap();
    tokio::spawn(async move {
        loop {
            tokio::spawn(serve(accept(&listener).await.0));
        }
    });
    address
}

async fn read_head(stream: &mut BufReader<TcpStream>) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
    head
}

/// Answers with the request's head, or switches protocols. After that it echoes.
async fn mirror(stream: TcpStream) {
    let mut stream = BufReader::new(stream);
    let head = read_head(&mut stream).await;
    let reply = match () {
        () if head.contains("upgrade:") => {
            "HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n".to_owned()
        }
        () if head.starts_with("POST") => "HTTP/1.1 200 OK\r\n\r\n".to_owned(),
        () => format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{head}", head.len()),
    };
    stream.write_all(reply.as_bytes()).await.unwrap();
    let (mut from, mut to) = tokio::io::split(stream);
    let _ = tokio::io::copy(&mut from, &mut to).await;
}

/// Gives the plain port.
fn proxy(endpoints: &[SocketAddr], options: Options) -> SocketAddr {
    let backend = Backend { endpoints: endpoints.into(), ..Default::default() };
    let routes = vec![Route { host: "a".into(), path: PathMatch::Default, backend }];
    let table = Table { sites: vec![Site { routes, options, ..Default::default() }], ..Default::default() };
    let routers = watch::channel(Arc::new(Router::new(table, "", &Metrics::default()))).1;
    let worker = Worker::new(routers.clone(), client::acceptor(routers).unwrap(), Semaphore::new(8).into()).unwrap();
    let (plain, address) = bind();
    tokio::spawn(worker.run([plain, bind().0]));
    address
}

async fn send(proxy: SocketAddr, head: &str) -> (String, BufReader<TcpStream>) {
    let mut stream = BufReader::new(TcpStream::connect(proxy).await.unwrap());
    stream.write_all(format!("{head}\n\n").replace('\n', "\r\n").as_bytes()).await.unwrap();
    (read_head(&mut stream).await, stream)
}

async fn status(proxy: SocketAddr, head: &str) -> String {
    send(proxy, head).await.0[9..12].to_owned()
}

#[tokio::test]
async fn only_a_trusted_proxy_can_speak_for_a_client() {
    let request =
        "GET /?q HTTP/1.1\nHost: A.:81\nX-Forwarded-For: 192.0.2.1\nX_Real_IP: b\nConnection: x-forwarded-proto";
    let (_, mut reply) = send(proxy(&[backend(mirror)], Options::default()), request).await;
    let seen = read_head(&mut reply).await;
    for line in [
        "GET /?q HTTP/1.1",
        "host: A.:81",
        "x-forwarded-for: 127.0.0.1",
        "x-forwarded-proto: http",
        "x-forwarded-port: 81",
    ] {
        assert!(seen.lines().any(|found| found == line) && !seen.contains("x_real"), "{seen}");
    }
    let trusting = Options { trusted_proxies: vec!["127.0.0.0/8".parse().unwrap()], ..Default::default() };
    let (_, mut reply) = send(proxy(&[backend(mirror)], trusting), request).await;
    assert!(read_head(&mut reply).await.contains("x-forwarded-for: 192.0.2.1, 127.0.0.1\r"));
}

#[tokio::test]
async fn each_refusal_has_its_status() {
    let (get, live) = ("GET / HTTP/1.1\nHost: a", backend(mirror));
    let with = |options| proxy(&[live], options);
    assert_eq!(status(with(Options::default()), "GET / HTTP/1.1\nHost: b").await, "404");
    assert_eq!(status(with(Options::default()), "GET / HTTP/1.1\nHost: a\nHost: b").await, "400");
    assert_eq!(status(with(Options { clients: Some(vec![]), ..Default::default() }), get).await, "403");
    assert_eq!(status(with(Options { plain: Plain::NeverServed, ..Default::default() }), get).await, "308");
    assert_eq!(status(with(Options { plain: Plain::Redirected, ..Default::default() }), get).await, "200");
    assert_eq!(status(proxy(&[], Options::default()), get).await, "503");
    assert_eq!(status(proxy(&[closed()], Options::default()), get).await, "502");
}

#[tokio::test]
async fn a_request_goes_to_another_endpoint_unless_it_may_have_had_an_effect() {
    let hangs_up = backend(|stream| async { drop(read_head(&mut BufReader::new(stream)).await) });
    let (closed, post) = (closed(), "POST / HTTP/1.1\nHost: a\nContent-Length: 0");
    let check = |first, head| status(proxy(&[first, backend(mirror)], Options::default()), head);
    assert_eq!(check(closed, post).await, "200");
    assert_eq!(check(hangs_up, "GET / HTTP/1.1\nHost: a").await, "200");
    assert_eq!(check(hangs_up, post).await, "502");
}

#[tokio::test]
async fn bytes_pass_both_ways_before_an_exchange_has_ended() {
    let proxy = proxy(&[backend(mirror)], Options::default());
    for (head, code) in [
        ("GET / HTTP/1.1\nHost: a\nConnection: Upgrade\nUpgrade: websocket", " 101 "),
        ("POST / HTTP/1.1\nHost: a\nContent-Length: 1000000", " 200 "),
    ] {
        let (reply, mut stream) = send(proxy, head).await;
        assert!(reply.contains(code), "{reply}");
        stream.write_all(b"ping\r\n\r\n").await.unwrap();
        assert!(read_head(&mut stream).await.contains("ping"));
    }
    assert_eq!(status(proxy, "GET / HTTP/1.1\nHost: a\nConnection: Upgrade\nUpgrade: h2c").await, "200");
}

#[tokio::test]
async fn grpc_reaches_its_backend_by_http2_and_gets_its_trailers() {
    let grpc = backend(|stream| async {
        let answer = hyper::service::service_fn(|request: Request<Incoming>| async {
            assert_eq!(request.headers()["te"], "trailers");
            let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            Ok::<_, hyper::Error>(Response::new(request.into_body().with_trailers(async { Some(Ok(trailers)) })))
        });
        let _ = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(stream), answer)
            .await;
    });
    let stream = TokioIo::new(TcpStream::connect(proxy(&[grpc], Options::default())).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    let call = Request::post("http://a/Echo").header("content-type", "application/grpc").header("te", "trailers");
    let reply =
        sender.send_request(call.body(Full::<Bytes>::from("hello")).unwrap()).await.unwrap().collect().await.unwrap();
    assert_eq!(reply.trailers().unwrap()["grpc-status"], "0");
    assert_eq!(reply.to_bytes(), "hello");
}
