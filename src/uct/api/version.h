/* The UCX release whose UCP API the library provides. */

#ifndef UCT_VERSION_H
#define UCT_VERSION_H

/* Open MPI 4.1 builds its btl/uct up to version 1.8, and 5.0 from 1.9 on. That component needs
 * UCT's data path, which is not offered, and a major number of 0 makes both leave it out. */
#define UCT_VERNO_MAJOR  0
#define UCT_VERNO_MINOR  22
#define UCT_VERNO_PATCH  0
#define UCT_VERNO_EXTRA  ""
#define UCT_VERNO_STRING "1.22.0"

#define UCT_MAJOR_BIT 24UL
#define UCT_MINOR_BIT 16UL

#define UCT_VERSION(major, minor) (((major) << UCT_MAJOR_BIT) | ((minor) << UCT_MINOR_BIT))
#define UCT_API                   UCT_VERSION(1L, 1L * UCT_VERNO_MINOR)

#endif
