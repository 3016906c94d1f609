//! Has the API server say who a caller is, and what it may do.

use coracle_api::{Api, Client};
use coracle_pki::Identity;
use http::StatusCode;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};

use super::{Denial, ask};

async fn review_token(client: &Client, token: &str) -> Result<Option<UserInfo>, Denial> {
    let review =
        TokenReview { spec: TokenReviewSpec { token: token.to_owned(), audiences: None }, ..Default::default() };
    let status = ask(coracle_api::create(&Api::all(client.clone()), &review)).await?.and_then(|review| review.status);
    Ok(status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user))
}

pub async fn check_may_get(
    client: &Client,
    caller: Option<&Identity>,
    bearer: Option<&str>,
    path: &str,
) -> Result<(), Denial> {
    let user = match (caller, bearer.filter(|token| !token.is_empty())) {
        // Kubernetes allows this group everything, so it is served while the API is down too.
        (Some(caller), _) if caller.groups.iter().any(|group| group == "system:masters") => return Ok(()),
        (Some(Identity { user, uid, groups, .. }), _) => {
            let groups = Some([&groups[..], &["system:authenticated".to_owned()]].concat());
            Some(UserInfo { username: Some(user.clone()), uid: uid.clone(), groups, extra: None })
        }
        (None, Some(token)) => review_token(client, token).await?,
        (None, None) => None,
    };
    let unknown = || {
        Denial(StatusCode::UNAUTHORIZED, "the caller is unknown; give a client certificate or a bearer token".into())
    };
    let UserInfo { username: user, uid, groups, extra } = user.ok_or_else(unknown)?;
    let wanted = Some(NonResourceAttributes { path: Some(path.to_owned()), verb: Some("get".to_owned()) });
    let spec =
        SubjectAccessReviewSpec { user, uid, groups, extra, non_resource_attributes: wanted, ..Default::default() };
    let review = SubjectAccessReview { spec, ..Default::default() };
    let status = ask(coracle_api::create(&Api::all(client.clone()), &review)).await?.and_then(|review| review.status);
    let denied = || Denial::forbidden(format!("the caller may not get {path}; bind it to the role system:monitoring"));
    status.is_some_and(|status| status.allowed).then_some(()).ok_or_else(denied)
}
