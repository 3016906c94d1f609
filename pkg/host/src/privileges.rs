//! What this process may do, and what its children inherit.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{self, Gid, Group, Uid};

pub const NOBODY: u32 = 65534;
const OPEN_FILES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub enum Capability {
    NetAdmin = 12,
    SysAdmin = 21,
    SysResource = 24,
}

pub fn is_root() -> bool {
    Uid::effective().is_root()
}

pub fn has(capability: Capability) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> capability as u32 & 1 == 1)
}

/// The id of the group with this name or number.
pub fn find_group(name: &str) -> Option<u32> {
    name.parse().ok().or_else(|| Some(Group::from_name(name).ok()??.gid.as_raw()))
}

/// A static program must not load the host's name service modules, which belong to another C library.
/// Call it before starting any thread.
#[expect(unsafe_code, reason = "only glibc's own call overrides nsswitch.conf")]
pub fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const std::ffi::c_char,
            services: *const std::ffi::c_char,
        ) -> std::ffi::c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")] {
        // SAFETY: this is its declaration in nss.h, and both strings are terminated and static.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

/// Lifts the limit on open files as far as needs no privilege.
pub fn raise_open_file_limit() -> io::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(OPEN_FILES)), hard)?)
}

/// Children inherit the mask, and containerd makes each container's root folder under it. With a stricter one, no
/// container that runs as another user could start. Secrets are given their modes explicitly.
pub fn use_usual_umask() {
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
}

/// Gives up root for good. Call it before starting any thread: the ban on new privileges is per thread.
pub fn give_up_root(id: u32) -> io::Result<()> {
    become_user(id)?;
    // Other processes of the same user must not read our memory.
    Ok(prctl::set_dumpable(false)?)
}

fn become_user(id: u32) -> io::Result<()> {
    prctl::set_no_new_privs()?;
    unistd::setgroups(&[])?;
    unistd::setgid(Gid::from_raw(id))?;
    Ok(unistd::setuid(Uid::from_raw(id))?)
}

/// Has the kernel kill the child when the *thread* that spawns it ends.
#[expect(unsafe_code, reason = "the signal can only be asked for by the child, between fork and exec")]
pub fn die_with_parent(command: &mut Command) {
    let parent = unistd::getpid();
    let request = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have died before the request.
        if unistd::getppid() == parent { Ok(()) } else { Err(nix::errno::Errno::ESRCH.into()) }
    };
    // SAFETY: the closure makes two async-signal-safe system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(request) };
}

/// Starts the child in a session of its own, where neither Ctrl-C nor a closed terminal reaches it.
#[expect(unsafe_code, reason = "std has no stable way to call setsid between fork and exec")]
pub fn leave_terminal(command: &mut Command) {
    // SAFETY: setsid is async-signal-safe, and the closure neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(unistd::setsid().map(drop)?)) };
}

/// The child fails beyond this much memory, and is the first that the kernel ends if the machine runs short.
#[expect(unsafe_code, reason = "std has no way to set a limit between fork and exec")]
pub fn limit_memory(command: &mut Command, bytes: u64) {
    let limit = move || {
        // Some containers forbid it.
        if let Ok(file) =
            nix::fcntl::open(c"/proc/self/oom_score_adj", nix::fcntl::OFlag::O_WRONLY, nix::sys::stat::Mode::empty())
        {
            let _ = unistd::write(file, b"1000");
        }
        Ok(nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_DATA, bytes, bytes)?)
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(limit) };
}

/// Starts the child as user and group `id`, with `root` as all that it can see of the files. Its program must be there.
#[expect(unsafe_code, reason = "std has no stable way to call chroot between fork and exec")]
pub fn confine(command: &mut Command, root: &std::path::Path, id: u32) -> io::Result<()> {
    let root = std::ffi::CString::new(root.as_os_str().as_encoded_bytes())?;
    let enter = move || {
        unistd::chroot(root.as_c_str())?;
        unistd::chdir(c"/")?;
        become_user(id)
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock. The child has one thread.
    unsafe { command.pre_exec(enter) };
    Ok(())
}
