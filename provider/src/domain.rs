//! Protection, parent, thread and XRC domains.

use std::ffi::c_void;
use std::ptr;

use crate::abi::{self, ParentInit, TdInit, parent_mask};
use crate::context::Context;
use crate::errno::{Errno, Result};
use crate::memory::{Allocator, Counted, Ref, Use, Users, try_box};

/// A protection domain, or a parent domain that stands for one.
#[repr(C)]
pub struct Domain {
    pub verbs: abi::Pd,
    pub context: Ref<Context>,
    pub number: u32,
    users: Users,
    parent: Option<Parent>,
}

struct Parent {
    _protection: Use<Domain>,
    thread: Option<Use<ThreadDomain>>,
    allocator: Option<Allocator>,
}

impl Domain {
    pub fn allocate(context: Ref<Context>) -> Result<Box<Self>> {
        let mut domain = try_box(Self {
            verbs: abi::Pd::default(),
            context,
            number: 0,
            users: Users::default(),
            parent: None,
        })?;
        domain.number = context
            .log
            .kernel(
                "alloc_pd",
                context.library.alloc_pd(&context, &domain.verbs),
            )?
            .pdn;
        Ok(domain)
    }

    pub fn allocate_parent(context: Ref<Context>, attr: &ParentInit) -> Result<Box<Self>> {
        let (log, mask) = (&context.log, attr.comp_mask);
        let protection = log.required("the parent domain's pd", attr.pd)?;
        log.supported(
            "the parent domain's comp_mask",
            mask,
            parent_mask::ALLOCATORS | parent_mask::PD_CONTEXT,
        )?;
        let callbacks = attr
            .alloc
            .under(mask, parent_mask::ALLOCATORS)
            .zip(attr.free.under(mask, parent_mask::ALLOCATORS));
        let allocator = match callbacks {
            None => None,
            Some((allocate, free)) => Some(Allocator {
                allocate: log.required("the parent domain's alloc", allocate)?,
                free: log.required("the parent domain's free", free)?,
                argument: attr
                    .pd_context
                    .under(mask, parent_mask::PD_CONTEXT)
                    .unwrap_or(ptr::null_mut()),
            }),
        };
        try_box(Self {
            verbs: abi::Pd {
                context: protection.verbs.context.clone(),
                handle: protection.verbs.handle.clone(),
            },
            context,
            number: protection.number,
            users: Users::default(),
            parent: Some(Parent {
                _protection: Use::new(protection),
                thread: attr.td.map(Use::new),
                allocator,
            }),
        })
    }

    pub fn destroy(&self) -> Result<()> {
        self.context.unused("domain", &self.users)?;
        match self.parent {
            Some(_) => Ok(()),
            None => self
                .context
                .log
                .kernel("dealloc_pd", self.context.library.dealloc_pd(&self.verbs)),
        }
    }

    pub fn is_parent(&self) -> bool {
        self.parent.is_some()
    }

    /// Whether the domain's queues may be used by several threads at once.
    pub fn needs_locks(&self) -> bool {
        self.parent
            .as_ref()
            .is_none_or(|parent| parent.thread.is_none())
    }

    pub fn allocator(&self) -> Option<&Allocator> {
        self.parent.as_ref()?.allocator.as_ref()
    }
}

impl Counted for Domain {
    fn users(&self) -> &Users {
        &self.users
    }
}

/// The application's promise to use some queues from one thread at a time.
#[repr(C)]
pub struct ThreadDomain {
    verbs: abi::Td,
    context: Ref<Context>,
    users: Users,
}

impl ThreadDomain {
    pub fn allocate(context: Ref<Context>, attr: &TdInit) -> Result<Box<Self>> {
        context
            .log
            .supported("the thread domain's comp_mask", attr.comp_mask, 0u32)?;
        try_box(Self {
            verbs: abi::Td {
                context: context.opened().as_ptr().into(),
            },
            context,
            users: Users::default(),
        })
    }

    pub fn destroy(&self) -> Result<()> {
        self.context.unused("thread domain", &self.users)
    }
}

impl Counted for ThreadDomain {
    fn users(&self) -> &Users {
        &self.users
    }
}

/// An XRC domain. The kernel keeps all of its state.
#[repr(C)]
pub struct XrcDomain {
    verbs: abi::Xrcd,
    context: Ref<Context>,
}

impl XrcDomain {
    pub fn open(context: Ref<Context>, attr: *mut c_void) -> Result<Box<Self>> {
        let domain = try_box(Self {
            verbs: abi::Xrcd::default(),
            context,
        })?;
        context.log.kernel(
            "open_xrcd",
            context.library.open_xrcd(&context, &domain.verbs, attr),
        )?;
        Ok(domain)
    }

    pub fn close(&self) -> Result<()> {
        self.context
            .log
            .kernel("close_xrcd", self.context.library.close_xrcd(&self.verbs))
    }
}

impl Context {
    /// Refuses to destroy `what` while other objects depend on it.
    pub fn unused(&self, what: &str, users: &Users) -> Result<()> {
        users.none().map_err(|_| {
            self.log
                .refuse(Errno::EBUSY, format_args!("the {what} is still in use"))
        })
    }
}
