//! etcd's users. A client is whoever its certificate names, and no user has a password.

use etcd_client::{Permission, UserAddOptions};

use crate::{COMPACT_KEY, Error, Member};

pub(crate) const ROOT: &str = "root";
pub(crate) const API_SERVER: &str = "kube-apiserver";

/// Changes only what is missing, since each change fails the requests that are under way.
pub(crate) async fn ensure(member: &Member, api_prefix: &str) -> Result<(), Error> {
    const STEP: &str = "set up auth";
    let auth = || member.client.auth_client();
    let (users, roles) = (member.ask(STEP, auth().user_list()).await?, member.ask(STEP, auth().role_list()).await?);
    for name in [ROOT, API_SERVER] {
        if !roles.roles().iter().any(|role| role == name) {
            member.ask(STEP, auth().role_add(name)).await?;
        }
        if !users.users().iter().any(|user| user == name) {
            member.ask(STEP, auth().user_add(name, "", Some(UserAddOptions::new().with_no_pwd()))).await?;
        }
        if member.ask(STEP, auth().user_get(name)).await?.roles().is_empty() {
            member.ask(STEP, auth().user_grant_role(name, name)).await?;
        }
    }
    let granted = member.ask(STEP, auth().role_get(API_SERVER)).await?.permissions();
    for wanted in [Permission::read_write(api_prefix).with_prefix(), Permission::read(COMPACT_KEY)] {
        if !granted.iter().any(|permission| permission.key() == wanted.key()) {
            member.ask(STEP, auth().role_grant_permission(API_SERVER, wanted)).await?;
        }
    }
    // This does nothing if it is on.
    member.ask(STEP, auth().auth_enable()).await.map(drop)
}
