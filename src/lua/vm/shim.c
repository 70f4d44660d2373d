/* What the runtime needs of LuaJIT beyond its public API. This is built against the vendored source. */

#define _GNU_SOURCE
#include <string.h>

#define LUA_LIB
#include "lua.h"
#include "lauxlib.h"
#include "lj_obj.h"
#include "lj_gc.h"
#include "lj_state.h"
#include "lj_str.h"
#include "lj_ctype.h"
#include "lj_cdata.h"

/* These are in the order of `Class` in stack.rs. */
enum { OTHER, SIGNED, UNSIGNED, FLOAT, BOOLEAN, POINTER };

struct lycosa_cdata {
	const void *bytes;
	uint32_t size, type, class;
};

/* `index` is positive, and holds cdata. */
void lycosa_view_cdata(lua_State *L, int index, struct lycosa_cdata *view)
{
	GCcdata *cdata = cdataV(L->base + index - 1);
	view->bytes = cdataptr(cdata);
	view->type = cdata->ctypeid;
	view->class = OTHER;
	if (cdataisv(cdata)) {
		view->size = cdatavlen(cdata);
		return;
	}
	CType *type = ctype_raw(ctype_cts(L), cdata->ctypeid);
	view->size = ctype_hassize(type->info) ? type->size : 0;
	if (ctype_isbool(type->info))
		view->class = BOOLEAN;
	else if (ctype_isfp(type->info))
		view->class = FLOAT;
	else if (ctype_isnum(type->info))
		view->class = type->info & CTF_UNSIGNED ? UNSIGNED : SIGNED;
	else if (ctype_isptr(type->info))
		view->class = POINTER;
}

static void *push(lua_State *L, GCcdata *cdata)
{
	setcdataV(L, L->top, cdata);
	incr_top(L);
	return cdataptr(cdata);
}

/* Pushes cdata that holds `size` bytes, whatever size its type has. */
void *lycosa_push_bytes(lua_State *L, uint32_t type, uint32_t size)
{
	lj_gc_check(L);
	return push(L, lj_cdata_newv(L, type, size, CT_MEMALIGN));
}

void lycosa_push_integer(lua_State *L, uint64_t bits, int is_signed)
{
	lj_gc_check(L);
	*(uint64_t *)push(L, lj_cdata_new_(L, is_signed ? CTID_INT64 : CTID_UINT64, 8)) = bits;
}

/* The collector and the debugger each keep state in the VM, which no other fiber may find. */
int lycosa_is_in_hook(lua_State *L)
{
	return (G(L)->hookmask & (HOOK_ACTIVE | HOOK_GC)) != 0;
}

/* A hook that raises an error calls this first. Otherwise no hook would run in the handler of an xpcall. */
void lycosa_leave_hook(lua_State *L)
{
	hook_leave(G(L));
}

static _Thread_local uintptr_t stack_limit;
static _Thread_local lua_Hook interrupt;

void lycosa_set_interrupt(lua_Hook hook)
{
	interrupt = hook;
}

/* Returns the limit before. */
uintptr_t lycosa_swap_stack_limit(uintptr_t limit)
{
	uintptr_t before = stack_limit;
	stack_limit = limit;
	return before;
}

/* LuaJIT bounds its own stack, but not that of the C functions through which a script can recurse. */
void lycosa_check_stack(lua_State *L)
{
	if ((uintptr_t)__builtin_frame_address(0) < stack_limit)
		luaL_error(L, "stack overflow");
}

/* This takes the place of LuaJIT's search for plain text, whose time is quadratic and cannot be interrupted. */
const char *lj_str_find(const char *text, const char *sought, MSize text_size, MSize sought_size)
{
	return memmem(text, text_size, sought, sought_size);
}

/* A pattern can take exponential time with no instruction at which a hook could run. So the string library is
   built once more here, and makes both checks wherever it compares its depth with this limit. */
static int check_match(lua_State *L)
{
	lycosa_check_stack(L);
	if ((*(volatile uint8_t *)&G(L)->hookmask & LUA_MASKCOUNT) && G(L)->hookf == interrupt)
		interrupt(L, NULL);
	return LJ_MAX_XLEVEL;
}

#undef LJ_MAX_XLEVEL
#define LJ_MAX_XLEVEL check_match(ms->L)
#define luaopen_string lycosa_open_string
#include "lib_string.c"
