//! A folder of an S3 bucket. A request's URL is as good as the keys for a while, so no error holds it.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use coracle_config::S3Settings;
use coracle_host::files::{self, At};
use coracle_pki::Trust;
use coracle_workflow::{Cause, Report};
use futures::TryStreamExt;
use http::header::{CONTENT_LENGTH, HOST};
use http::{Method, Request};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Credentials, S3Action, UrlStyle};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use tokio_util::io::ReaderStream;
use url::{Position, Url};

use crate::Error;

const SIGNATURE_LIFE: Duration = Duration::from_secs(900);
const ANSWER_BYTES: usize = 4 << 20;
/// Of a thousand objects each.
const MAX_PAGES: usize = 100;

pub(crate) struct Bucket<'a>(pub &'a S3Settings);

type Body = UnsyncBoxBody<Bytes, std::io::Error>;

async fn text(body: Incoming) -> Result<String, Cause> {
    Ok(String::from_utf8_lossy(&Limited::new(body, ANSWER_BYTES).collect().await?.to_bytes()).into_owned())
}

impl Bucket<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.0.folder)
    }

    pub fn location(&self, name: &str) -> String {
        format!("s3://{}/{}", self.0.bucket, self.key(name))
    }

    fn signer(&self) -> Result<(rusty_s3::Bucket, Credentials), Cause> {
        let S3Settings { endpoint, bucket, region, access_key, secret_key, session_token, .. } = self.0;
        let style = if self.0.has_bucket_in_host { UrlStyle::VirtualHost } else { UrlStyle::Path };
        let credentials = match session_token {
            Some(token) => Credentials::new_with_token(access_key, secret_key.expose(), token.expose()),
            None => Credentials::new(access_key, secret_key.expose()),
        };
        Ok((rusty_s3::Bucket::new(endpoint.clone(), style, bucket.clone(), region.clone())?, credentials))
    }

    fn trust(&self) -> Result<Trust, Cause> {
        Ok(match &self.0.ca {
            _ if self.0.skips_verification => Trust::Anybody,
            Some(path) => Trust::pem(&String::from_utf8_lossy(
                &files::load(path)?.ok_or(std::io::ErrorKind::NotFound).at("read", path)?,
            )),
            None => Trust::Roots(rustls_native_certs::load_native_certs().certs),
        })
    }

    async fn send(&self, method: Method, url: Url, (body, length): (Body, u64)) -> Result<Incoming, Cause> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let stream = TcpStream::connect((&*host, url.port_or_known_default().unwrap_or_default())).await?;
        let stream = match url.scheme() {
            "http" => Either::Left(stream),
            _ => Either::Right(
                TlsConnector::from(self.trust()?.client_config(None)?).connect(host.try_into()?, stream).await?,
            ),
        };
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        // It ends with the answer.
        tokio::spawn(connection);
        let request = Request::builder().method(method).uri(&url[Position::BeforePath..]);
        let request =
            request.header(HOST, &url[Position::BeforeHost..Position::AfterPort]).header(CONTENT_LENGTH, length);
        let (head, body) = sender.send_request(request.body(body)?).await?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        // The rest of S3's answer can quote the request.
        let answer = text(body).await.unwrap_or_default();
        let code =
            answer.split_once("<Code>").map_or("", |(_, rest)| rest).chars().take_while(char::is_ascii_alphanumeric);
        Err(format!("{} {}", head.status, String::from_iter(code.take(64))).trim().into())
    }

    async fn attempt<T>(
        &self,
        step: &'static str,
        name: &str,
        work: impl Future<Output = Result<T, Cause>>,
    ) -> Result<T, Error> {
        let outcome = tokio::time::timeout(self.0.timeout, work)
            .await
            .unwrap_or_else(|_| Err("it took longer than etcd-s3-timeout".into()));
        let place = format!("{} at {}", self.location(name), self.0.endpoint);
        outcome.map_err(|error| Error::S3 { step, place, reason: Report(&*error).to_string() })
    }

    pub async fn upload(&self, name: &str, path: &Path) -> Result<(), Error> {
        let file = File::open(path).at("read", path)?;
        let upload = async {
            let ((bucket, keys), length) = (self.signer()?, file.metadata()?.len());
            let body = StreamBody::new(
                ReaderStream::with_capacity(tokio::fs::File::from(file), 256 << 10).map_ok(Frame::data),
            );
            let url = bucket.put_object(Some(&keys), &self.key(name)).sign(SIGNATURE_LIFE);
            self.send(Method::PUT, url, (body.boxed_unsync(), length)).await.map(drop)
        };
        self.attempt("upload", name, upload).await
    }

    pub async fn download(&self, name: &str, file: File, path: &Path) -> Result<(), Error> {
        let download = async {
            let ((bucket, keys), mut file) = (self.signer()?, tokio::fs::File::from(file));
            let url = bucket.get_object(Some(&keys), &self.key(name)).sign(SIGNATURE_LIFE);
            let mut body = self.send(Method::GET, url, Default::default()).await?.into_data_stream();
            while let Some(bytes) = body.try_next().await? {
                file.write_all(&bytes).await.at("write", path)?;
            }
            Ok(file.flush().await.at("write", path)?)
        };
        self.attempt("download", name, download).await
    }

    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        let delete = async {
            let (bucket, keys) = self.signer()?;
            let url = bucket.delete_object(Some(&keys), &self.key(name)).sign(SIGNATURE_LIFE);
            self.send(Method::DELETE, url, Default::default()).await.map(drop)
        };
        self.attempt("delete", name, delete).await
    }

    /// The names and sizes of the objects in the folder itself.
    pub async fn list(&self) -> Result<Vec<(String, u64)>, Error> {
        let list = async {
            let ((bucket, keys), mut found, mut next) = (self.signer()?, Vec::new(), None::<String>);
            for _ in 0..MAX_PAGES {
                let mut request = bucket.list_objects_v2(Some(&keys));
                request.with_prefix(&self.0.folder);
                request.with_delimiter("/");
                next.into_iter().for_each(|token| request.with_continuation_token(token));
                let answer =
                    text(self.send(Method::GET, request.sign(SIGNATURE_LIFE), Default::default()).await?).await?;
                let page = ListObjectsV2::parse_response(&answer)?;
                let name = |key: &str| key.rsplit('/').next().unwrap_or_default().to_owned();
                found.extend(page.contents.iter().map(|object| (name(&object.key), object.size.unwrap_or(0))));
                next = page.next_continuation_token.filter(|token| !token.is_empty());
                if next.is_none() {
                    return Ok(found);
                }
            }
            Err("the folder holds too many objects".into())
        };
        self.attempt("list", "", list).await
    }
}
