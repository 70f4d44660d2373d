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
#include "lj_tab.h"
#include "lj_ctype.h"
#include "lj_cdata.h"

/* These are in the order of `Class` in stack.rs. */
enum { CDATA, SIGNED, UNSIGNED, FLOAT, BOOLEAN, POINTER, NIL, IS_FALSE, IS_TRUE, NUMBER, STRING, TABLE, FUNCTION, THREAD, USERDATA };

struct lycosa_view {
	const void *bytes;
	double number;
	uint32_t size, type;
};

static uint32_t view_cdata(lua_State *L, GCcdata *cdata, struct lycosa_view *view)
{
	view->bytes = cdataptr(cdata);
	view->type = cdata->ctypeid;
	if (cdataisv(cdata)) {
		view->size = cdatavlen(cdata);
		return CDATA;
	}
	CType *type = ctype_raw(ctype_cts(L), cdata->ctypeid);
	view->size = ctype_hassize(type->info) ? type->size : 0;
	if (ctype_isbool(type->info))
		return BOOLEAN;
	if (ctype_isfp(type->info))
		return FLOAT;
	if (ctype_isnum(type->info))
		return type->info & CTF_UNSIGNED ? UNSIGNED : SIGNED;
	return ctype_isptr(type->info) ? POINTER : CDATA;
}

/* Gives the class of a value, and its content, in one call where the API takes two. `index` is positive. */
uint32_t lycosa_view(lua_State *L, int index, struct lycosa_view *view)
{
	cTValue *value = L->base + index - 1;
	if (value >= L->top || tvisnil(value))
		return NIL;
	if (tvisnumber(value)) {
		view->number = numberVnum(value);
		return NUMBER;
	}
	if (tvisstr(value)) {
		view->bytes = strVdata(value);
		view->size = strV(value)->len;
		return STRING;
	}
	if (tvistab(value))
		return TABLE;
	if (tviscdata(value))
		return view_cdata(L, cdataV(value), view);
	if (tvisbool(value))
		return tvistrue(value) ? IS_TRUE : IS_FALSE;
	return tvisfunc(value) ? FUNCTION : tvisthread(value) ? THREAD : USERDATA;
}

/* Gives the length of the table at `index` if it has only the keys 1 to N and no metatable, and otherwise may give -1. */
int lycosa_plain_length(lua_State *L, int index)
{
	GCtab *table = tabV(L->base + index - 1);
	uint32_t end = table->asize;
	if (tabref(table->metatable) || table->hmask > 0 || (end > 0 && !tvisnil(arrayslot(table, 0))))
		return -1;
	while (end > 1 && tvisnil(arrayslot(table, end - 1)))
		end--;
	for (uint32_t key = 1; key < end; key++)
		if (tvisnil(arrayslot(table, key)))
			return -1;
	return end > 0 ? end - 1 : 0;
}

const void *lycosa_values_of(lua_State *L)
{
	return mref(L->stack, void);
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
