//! The namespaces of the sandbox, and how its steps say what went wrong.

use std::{fs, io, mem};

use rustix::process;

pub trait Doing<T> {
    fn doing(self, what: &str) -> Result<T, String>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: &str) -> Result<T, String> {
        self.map_err(|error| format!("cannot {what}: {}", error.into()))
    }
}

pub fn check(result: i32) -> io::Result<()> {
    match result {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// This process must have one thread.
pub fn enter() -> Result<(), String> {
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    let own = libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC;
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::unshare(own) }).doing("make a user namespace")?;
    let maps = [
        ("setgroups", "deny".to_owned()),
        ("uid_map", format!("{user} {user} 1")),
        ("gid_map", format!("{group} {group} 1")),
    ];
    for (name, text) in maps {
        fs::write(format!("/proc/self/{name}"), text).doing("map the user into a namespace")?;
    }
    Ok(())
}

/// Clusters often allow the other namespaces and not this one.
pub fn leave_network() -> Result<(), String> {
    // SAFETY: the call takes no pointer.
    let left = unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWUTS) };
    check(left).doing("make a network namespace")?;
    // Launchers look up the host's name, and only this one leads anywhere.
    rustix::system::sethostname(b"localhost").doing("name the host")?;
    start_loopback().doing("start the loopback interface")
}

fn start_loopback() -> io::Result<()> {
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    // SAFETY: all zeros is a valid request, and the pointer is valid for the call.
    check(unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(
            std::os::fd::AsRawFd::as_raw_fd(&socket),
            libc::SIOCSIFFLAGS,
            &request,
        )
    })
}
