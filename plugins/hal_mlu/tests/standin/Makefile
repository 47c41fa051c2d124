# A stand-in for Neuware's four libraries. docs/mlu.md lists its settings.
PREFIX ?= $(CURDIR)/build
# The symbols of CNNL 1 and CNRT 6 (`old`), of CNNL 2 and CNRT 7 (`new`), or of CNRT 4 (`ancient`).
RELEASE ?= old
# `guessed`, or `shuffled` for other numbers in the unconfirmed enums.
ENUMS ?= guessed
CFLAGS ?= -O2

LIB := $(PREFIX)/lib64
INCLUDE := $(PREFIX)/include
CHOICE := $(LIB)/.$(RELEASE)-$(ENUMS)
COMPILE = $(CC) $(CFLAGS) -std=gnu11 -Wall -fopenmp-simd -fPIC -shared -pthread -Imachine \
	-DRELEASE_$(RELEASE) -Wl,-soname,$(@F) -o $@ $(filter %.c,$^)
WITH_MACHINE = -L$(LIB) -lstandin -lm -Wl,-rpath,'$$ORIGIN'

.PHONY: all
all: $(LIB)/libcnrt.so $(LIB)/libcndrv.so $(LIB)/libcndev.so $(LIB)/libcnnl.so

$(CHOICE):
	mkdir -p $(LIB) $(INCLUDE)
	rm -f $(LIB)/.*-*
	touch $@

$(LIB)/libstandin.so: $(wildcard machine/*) $(CHOICE)
	$(COMPILE)

$(LIB)/libcnrt.so: $(if $(filter ancient,$(RELEASE)),cnrt4.c,cnrt.c) $(LIB)/libstandin.so
	$(COMPILE) $(WITH_MACHINE)

$(LIB)/libcndrv.so: cndrv.c modules.c $(LIB)/libstandin.so
	$(COMPILE) $(WITH_MACHINE)

$(LIB)/libcndev.so: cndev.c $(LIB)/libstandin.so
	$(COMPILE) $(WITH_MACHINE)

$(LIB)/libcnnl.so: $(wildcard cnnl/* enums/*) $(LIB)/libstandin.so
	cp enums/$(ENUMS).h $(INCLUDE)/cnnl.h
	cp enums/cnnl_core.h $(INCLUDE)
	$(COMPILE) -I$(INCLUDE) $(WITH_MACHINE)
